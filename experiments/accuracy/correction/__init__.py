"""Corrects a profile's constants to a user's measured runs, or says why it should not be done.

procedure.py     the steps in order, and the `Attempt` that comes of them
replays.py       simulates a run, and pairs some of its requests with their predictions
holdout.py       checks the runs, and divides them into what is fitted and what is left out
fitting.py       moves the constants that the runs determine
limits.py        what a believable correction stays within
verdict.py       refuses an attempt that is outside the limits, or says what is doubtful about it
causes.py        which setting is likely to be wrong, when a correction is not believable
record.py        the profile of an attempt that passed, with how it was tested
"""
