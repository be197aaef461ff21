"""Finding where two runs diverge.

`pairing` matches the records of two runs, and `difference` measures each pair. `table` sorts the
measurements into the order of execution, on disk. `judge` goes through them and says how large
each error may be, and `wording` puts the finding in sentences. `walk` does all this in turn, and
`result` is what the user gets.
"""
