"""Finding where two runs diverge.

`pairing` matches the records of two runs, and `difference` measures each pair. `table` sorts the
measurements into the order of execution, on disk. `judge` walks through them and says how large
each error may be, and `wording` puts the finding in sentences. `result` is what the user gets.
"""
