"""Corrects a profile's constants to a user's measured runs, or says why it should not be done.

procedure.py     the steps in order, and the profile that comes of them
replays.py       simulates a run, and pairs some of its requests with their predictions
holdout.py       checks the runs, and divides them into what is fitted and what is left out
fitting.py       moves the constants that the runs determine
limits.py        what a believable correction stays within
causes.py        which setting is likely to be wrong, when a correction is not believable
"""
