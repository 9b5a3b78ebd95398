"""What the scheduler asks a backend to do, and what it is told in return."""

from enum import IntEnum
from typing import NamedTuple

from msgspec import Struct, field

from research.clock import NEVER
from research.core.blocks import Blocks
from research.core.sequence import Sequence, Transfer
from research.costs import Shape


class Activity(IntEnum):
    """What a grant does for its request."""

    PREFILL = 0
    DECODE = 1
    RECOMPUTE = 2
    PADDING = 3  # it has all its output, but its seat in a padded batch is still computed


# Looking a member up on its enum is slow, and these are compared for every grant.
PREFILL = Activity.PREFILL
DECODE = Activity.DECODE
RECOMPUTE = Activity.RECOMPUTE
PADDING = Activity.PADDING


class Grant(Struct):
    """One request's share of a step: from position `start`, compute `tokens` known tokens."""

    activity: Activity
    start: int
    tokens: int
    blocks: Blocks  # the request's block table, which covers every position computed here
    samples: bool  # it reaches the last known token, and so yields a new one
    from_placeholder: bool = False  # its one token is what the step before this one samples
    drafts: int = 0  # guessed tokens to verify after the known ones
    padding: int = 0  # meaningless tokens to compute after those
    emitted: int = 0  # set when the step is committed


class Copy(NamedTuple):
    """KV to move between the device's pool and the host's, block for block."""

    to_host: bool
    device_blocks: Blocks
    host_blocks: Blocks
    size_blocks: int = 0  # of all that the step waits for, as `kv.blocks` counts
    of_cache: bool = False  # `host_blocks` are the host cache's, and not the swap space's


class Step(Struct, eq=False):
    """Do the copies in order, then run the grants as one batch.

    A replica's steps must take effect in the order in which they were planned, because one may
    reuse the blocks of a request that was preempted from the step before. Within a step, each
    layer's KV must be written before any of it is read, because a grant may hit a block that an
    earlier grant writes.
    """

    planned_ns: int
    grants: dict[Sequence, Grant] = field(default_factory=dict)
    copies: list[Copy] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)  # while this step was being planned
    shape: Shape = Shape()  # of the grants, and of the sequences in lockstep, which get none
    start_ns: int = NEVER  # when it was planned, or when the step before it ended
    watched: bool = False  # the policy hears of each of its repeats, or has a say in them

    # The rest is the core's own.
    deferred_frees: list[Sequence] = field(default_factory=list)  # ended, but written to here
    repeatable: bool = True  # the same would be planned again, unless something happened first
    moved: bool = False  # some request changed its status as it was planned
    tried_queue: bool = False  # it was not too full to look at the head of the queue
    running: int = 0
    waiting: int = 0
    kv_blocks: int = 0
    prefill_tokens: int = 0
    decode_tokens: int = 0
    padding_tokens: int = 0

    def measure(self, decodes: int, context: int, longest: int) -> None:
        """Sets `shape` and the token counts from the grants, on top of the decodes in lockstep."""
        chunks = []
        logits = decodes
        decode_tokens = decodes
        for grant in self.grants.values():
            width = grant.tokens + grant.drafts
            if grant.activity is DECODE:
                decode_tokens += width
            else:
                self.prefill_tokens += width
            if grant.samples:
                logits += 1 + grant.drafts
            if grant.padding:
                self.padding_tokens += grant.padding
                width += grant.padding
            if width > 1:
                chunks.append((width, grant.start))
            else:
                decodes += 1
                context += grant.start
                if grant.start > longest:
                    longest = grant.start
        self.decode_tokens = decode_tokens
        self.shape = Shape(chunks, decodes, context, longest, logits)


class Sample(NamedTuple):
    """What a sampling grant yielded."""

    tokens: int = 1  # one, and one more for each accepted draft; 0 if the backend threw it away
    stopped: bool = False  # the last of them is an end token, or completes a stop string
    untried_drafts: int = 0  # granted, but the backend had no guess for them


class Outcome(Struct):
    """What a call to the scheduler brought about. The caller passes it on to its cluster."""

    step: Step | None = None  # to be launched
    ended: list[Sequence] = field(default_factory=list)  # each has had its one final event
    handed_off: list[Sequence] = field(default_factory=list)  # each needs a decode replica
    transfers: list[Transfer] = field(default_factory=list)  # to start once `step` is launched
    wake_ns: int = NEVER  # with no step in flight: when to schedule, if no message comes first
