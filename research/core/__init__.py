"""The scheduler core: no clock, no I/O, no tensors. Start at `scheduler.py`.

These names are its front door. Backends, routers and metrics import nothing else from it.
"""

from research.core.blocks import Blocks, no_blocks
from research.core.intake import CANCELLED
from research.core.kv_layout import KVLayout
from research.core.limits import Limits
from research.core.memory.interface import NO_HIT, CacheHit
from research.core.overrides import likely_slips, mentions, own_hooks
from research.core.record import (
    PLAN_COLUMNS,
    REQUEST_COLUMNS,
    SPAN_COLUMNS,
    Absence,
    Record,
)
from research.core.scheduler import Load, Scheduler
from research.core.sequence import ENDINGS, Ending, Sequence, Transfer
from research.core.step import Activity, Copy, Grant, Outcome, Sample, Step

__all__ = [
    "CANCELLED",
    "ENDINGS",
    "NO_HIT",
    "PLAN_COLUMNS",
    "REQUEST_COLUMNS",
    "SPAN_COLUMNS",
    "Absence",
    "Activity",
    "Blocks",
    "CacheHit",
    "Copy",
    "Ending",
    "Grant",
    "KVLayout",
    "Limits",
    "Load",
    "Outcome",
    "Record",
    "Sample",
    "Scheduler",
    "Sequence",
    "Step",
    "Transfer",
    "likely_slips",
    "mentions",
    "no_blocks",
    "own_hooks",
]
