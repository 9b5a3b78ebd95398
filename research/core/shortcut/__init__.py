"""The shortcut: work in proportion to what changes, not to batch size or step count.

`lockstep.py` spares the planner from visiting requests that only decode, and `repeats.py` spares it
from planning the same step again. `watched.py` repeats steps for a policy that has hooks in each.
The simulator uses all three, and the engine the first. Results are exactly those of step-by-step
mode, which the tests compare this with. A first reading can skip this folder: in that mode the
lockstep has no members, and nothing repeats.
"""
