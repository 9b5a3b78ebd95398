"""What a client asks for. A job never changes; its progress is kept in a `Sequence`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, NamedTuple, Self

import msgspec

from research.settings import Count, Duration, Natural, NonNegative, Positive, Share, build, check

Stops = Annotated[
    list[str] | tuple[str, ...],
    "a list of strings, none empty",
    lambda stops: all(isinstance(stop, str) and stop for stop in stops),
]


@dataclass(frozen=True, kw_only=True)
class Tier:
    """A class of service. A limit of None does not apply."""

    name: str = "default"
    share: Positive = 1.0  # of the traffic, relative to the other tiers
    priority: float = 0
    ttft_s: Duration | None = None
    tpot_s: Duration | None = None
    max_batch_size: Count | None = None  # its requests only run in batches this small
    max_context_tokens: Count | None = None  # longer requests are rejected
    e2e_s: Duration | None = None


def read_tiers(section: Mapping[Any, Any], limits: Mapping[str, float | None]) -> dict[str, Tier]:
    """Checks the config's `tiers`. One that has no latency limits of its own takes these."""
    tiers = {}
    for key, values in section.items():
        name = str(key)
        check(f"tiers.{name}", values, dict)
        tiers[name] = build(Tier, {**limits, **values, "name": name}, f"tiers.{name}")
    return tiers


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How the engine chooses tokens. The defaults are greedy."""

    temperature: NonNegative = 0.0
    top_k: Count | None = None
    top_p: Share = 1.0
    seed: Natural = 0
    stop: Stops = ()


class BlockHashes(NamedTuple):
    """Content known only by a trace's hashes: equal leading values mean equal leading tokens."""

    values: Sequence[int]  # of any size
    block_tokens: int | Fraction  # that each value stands for; a fraction once lengths are scaled
    tokens: int  # described in all: the prompt, and the output too if a later turn repeats it
    continues: bool = False  # the prompt starts with the turn before, and whatever that one output


DEFAULT_TIER = Tier()
GREEDY = Sampling()


class Job(msgspec.Struct, frozen=True, gc=False):
    """One request, as the client sends it."""

    id: str
    prompt_tokens: int
    output_tokens: int  # exactly this many, or at most this many with `stop_at_eos`
    arrival_ns: int = 0  # as planned: latencies count from here, however late the client is
    priority: float = 0  # lower is more urgent
    tenant: str = ""
    tier: Tier = DEFAULT_TIER
    cancel_after_ns: int | None = None  # the client leaves this long after arriving

    # What is known of the content, for the prefix cache. A job with neither shares nothing.
    token_ids: tuple[int, ...] | None = None  # the prompt; in a replay, then the recorded output
    hashes: BlockHashes | None = None

    follows: str | None = None  # the previous turn: this one arrives `think_ns` after that one ends
    think_ns: int = 0
    # But no sooner than this after the first turn. A first turn's is a closed loop's earliest time.
    not_before_ns: int = 0

    stop_at_eos: bool = False
    min_tokens: int = 0  # of output that must come before an end token may
    sampling: Sampling = GREEDY

    session: str = ""  # the conversation or the agent's task that it is a turn of
    turn: int = 0  # how many of its session's requests come before it
    max_tokens: int | None = None  # the client's cap, which unlike `output_tokens` a policy may see
    extra: Mapping[str, Any] | None = None  # the columns of its trace that Headway has no use for

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return msgspec.structs.replace(self, **changes)

    @property
    def kv_tokens(self) -> int:
        """The KV slots it needs at most. The last token is never fed back, so it needs none."""
        return self.prompt_tokens + self.output_tokens - 1
