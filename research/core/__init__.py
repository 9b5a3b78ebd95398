"""The scheduler core: no clock, no I/O, no tensors. Read `scheduler.py`, then `planner.py` and `roster.py`."""
