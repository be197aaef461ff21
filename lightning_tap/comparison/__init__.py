"""Finding where two runs diverge.

`pairing` matches the records of two runs, `record_pair` reads each pair as a `matrix`, and
`difference` measures it. `database` sorts the measurements into the order of execution, on disk.
`judge` goes through them and says how large each error may be, and `wording` puts the finding in
sentences. `walk` does all this in turn, and `result` is what the user gets.
"""
