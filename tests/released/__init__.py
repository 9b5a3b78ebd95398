"""What release 959a84a promised, held through its public surface alone.

`stored/` has runs, a sweep and profiles that the release wrote. `expected/` has what the release
answers to the questions that these tests ask; `record.py` writes it.
"""
