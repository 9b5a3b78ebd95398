"""The `workload.*` keys."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from research.settings import Count, Duration, NonNegative, Positive, Share, count_up_to

# Far above real use, and low enough to refuse a mistake at once and not after filling the memory.
MAX_REQUESTS = 10_000_000
MAX_TOKENS = 100_000_000
MAX_SPAN_S = 1e9
MAX_TURNS = 10_000
MAX_SYSTEM_PROMPT_TOKENS = 10_000_000
MAX_SHARED_PROMPT_TOKENS = 10**11  # summed over a workload with turns or a system prompt
MAX_TENANTS = 100_000

RequestCount = Annotated[int, count_up_to(MAX_REQUESTS)]
TokenCount = Annotated[int, count_up_to(MAX_TOKENS)]
TurnCount = Annotated[Count, count_up_to(MAX_TURNS)]
SystemPromptTokens = Annotated[int, count_up_to(MAX_SYSTEM_PROMPT_TOKENS)]


def _is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        return False
    return True


Encoding = Annotated[str, "a text encoding, such as utf-8, cp1252 or shift_jis", _is_encoding]


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """What every workload has: how many requests, when they come, and from whom."""

    requests: RequestCount | None = None
    rate: Positive | None = None
    concurrency: Count | None = None
    arrivals: Literal["poisson", "gamma", "uniform", "all_at_once"] | None = None
    burstiness: Positive = 2.0  # of gamma arrivals: the gaps' standard deviation over their mean
    end_rate: Positive | None = None  # ramp from `rate` to this
    length_scale: Positive = 1.0
    clip: bool = False  # shorten what exceeds the model's context, instead of rejecting it
    tenants: dict[str, Any] | None = None  # name: share of the traffic
    cancel_after_s: Duration | None = None
    max_tokens: TokenCount | None = None  # the clients' cap on each output
    think_s: NonNegative = 0.0  # the median pause between the turns of a session
    think_sigma: NonNegative = 0.0  # lognormal spread
    max_think_s: NonNegative | None = None  # no pause is longer, whether drawn or read


@dataclass(frozen=True, kw_only=True)
class Synthetic(Traffic):
    """Requests drawn from distributions."""

    prompt_tokens: TokenCount  # the medians
    output_tokens: TokenCount
    prompt_sigma: NonNegative = 0.0  # lognormal spread
    output_sigma: NonNegative = 0.0
    length_spread: Share = 0.0  # uniform spread
    max_prompt_tokens: TokenCount | None = None  # where the lognormal is cut off
    max_output_tokens: TokenCount | None = None
    long_share: Share = 0.0  # this share of the requests...
    long_scale: Positive = 10.0  # ...is this many times as long
    system_prompt_tokens: SystemPromptTokens | None = None  # put before each prompt
    system_prompts: RequestCount = 1  # how many different ones there are
    turns: TurnCount = 1  # the median number of requests in a session
    turns_sigma: NonNegative = 0.0
    first_prompt_tokens: TokenCount | None = None  # for a session's first turn, if it differs
    first_prompt_sigma: NonNegative = 0.0
    max_session_tokens: TokenCount | None = None  # a session ends before it outgrows this
    tool_share: Share = 0.0  # this share of the turns call a tool...
    tool_s: NonNegative = 0.0  # ...whose time is then the pause
    tool_sigma: NonNegative = 0.0

    @property
    def has_sessions(self) -> bool:
        return self.turns > 1 or self.turns_sigma > 0


@dataclass(frozen=True, kw_only=True)
class Trace(Traffic):
    """Requests read from a file."""

    path: str
    encoding: Encoding | None = None  # None detects UTF-8, UTF-16 or Windows-1252
    columns: dict[str, Any] = field(default_factory=dict)  # our name: the file's
    where: dict[str, Any] = field(default_factory=dict)  # a column: the value, or values, to keep
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    latency_unit: Literal["s", "ms", "us", "ns"] | None = None  # of a log's ttft_s and e2e_s
    day_first: bool | None = None
    decimal: Literal["point", "comma"] | None = None
    hash_block_tokens: Count | None = None
    output_tokens: TokenCount | None = None  # for rows that give none
    start_s: NonNegative = 0.0  # a window, counted from the file's earliest request
    end_s: Positive | None = None
    speedup: Positive = 1.0


@dataclass(frozen=True, kw_only=True)
class Generated(Trace):
    """The rows of a trace, from a user's code. `path` is its name."""

    target: Callable[..., Any]  # returns an iterable of rows
    arguments: dict[str, Any]
