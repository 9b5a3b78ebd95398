"""KV memory: `interface.py` is what the planner and the state machine know; `paged.py` is ours.

The scheduler makes it, and only the scheduler and the shortcut look at its pool.
"""
