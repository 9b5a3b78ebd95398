"""Whether a run settled, fell ever further behind, or was too short to tell.

It is judged by the work in the whole system while conversations keep arriving. A request by itself
is a conversation of one turn. Work is counted in average conversations, from a conversation's
arrival until its end, so it makes no difference where a backlog is kept.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from research.clock import NS_PER_S
from research.results.tables import Results
from research.results.window import Window, time_since

Regime = Literal["steady", "overloaded", "too_short", "varying", "burst"]

BINS = 200
MIN_CONVERSATIONS = 20
MIN_STAYS = 3  # a steady window is at least this many times as long as a conversation
VARYING = 0.5  # a steady load stays within this share of its mean
MIN_EXCESS = 0.01  # a backlog that gains less than this share of the arrivals is not growing

# These are in units of `_Conversations.noise`. Over 1,000 requests, GROWING tells a queue at
# 80% of its limit from one at 120% all but once in 500 times.
GROWING = 0.5
RISING = 1.5
WANDERING = 0.15  # at its limit, a queue's level has a standard deviation of about 0.25


@dataclass(frozen=True)
class _Conversations:
    start_s: NDArray[np.float64]
    end_s: NDArray[np.float64]
    work: NDArray[np.float64]  # 1 on average, half for the prompts and half for the outputs
    waiting_s: NDArray[np.float64]  # queued, preempted, stalled or in transfer

    @property
    def stay_s(self) -> NDArray[np.float64]:
        return self.end_s - self.start_s

    @property
    def noise(self) -> float:
        """The standard deviation of the work that arrives in the run, were the arrivals Poisson."""
        return float(np.sqrt((self.work**2).sum()))


def find_regime(results: Results, *, open_loop: bool) -> tuple[Regime, Window | None]:
    """Returns the regime, and if that is `steady`, the time between the warm-up and the drain."""
    conversations = _conversations(results)
    drain_s = float(conversations.start_s.max())
    if drain_s == 0:
        return "burst", None
    if len(conversations.work) < MIN_CONVERSATIONS:
        return "too_short", None

    edges_s = np.linspace(0, drain_s, BINS + 1)
    waiting_share = conversations.waiting_s / np.maximum(conversations.stay_s, 1 / NS_PER_S)
    waiting_share -= waiting_share.min()  # what even the luckiest waited is a delay, not a queue
    backlog = _in_system(conversations, conversations.work, edges_s)
    waiting = _in_system(conversations, conversations.work * waiting_share, edges_s)

    # A batch that grows may only be filling, since a larger one shares a step's fixed cost.
    cannot_catch_up = _keeps_growing(waiting, conversations) or _least_time_s(results) > drain_s
    if open_loop and _keeps_growing(backlog, conversations) and cannot_catch_up:
        return "overloaded", None
    if open_loop and _load_varies(conversations):
        return "varying", None

    stay_s = float(conversations.stay_s.mean())
    first_bin = max(warm_up_length(backlog), int(np.searchsorted(edges_s, stay_s)))
    if first_bin > BINS // 2 or drain_s - edges_s[first_bin] < MIN_STAYS * stay_s:
        return "too_short", None
    if not _has_settled(backlog[first_bin:], waiting[first_bin:], conversations):
        return "too_short", None
    return "steady", Window(float(edges_s[first_bin]), drain_s)


def warm_up_length(series: NDArray[np.float64]) -> int:
    """How many leading values to drop from a series that starts from an empty system.

    This is White's marginal standard error rule (MSER): drop what leaves the least standard error,
    up to half. MSER also drops a peak that comes early, so this stops where the series first
    reaches its level.
    """
    errors = [series[cut:].var() / (len(series) - cut) for cut in range(len(series) // 2 + 1)]
    cut = int(np.argmin(errors))
    reached = np.flatnonzero(series[:cut] >= series[cut:].mean())
    return int(reached[0]) if len(reached) else cut


def _conversations(results: Results) -> _Conversations:
    requests = results.requests
    conversation = results.conversations()
    count = conversation.max() + 1
    start_s = np.full(count, np.inf)
    end_s = np.zeros(count)
    np.minimum.at(start_s, conversation, requests["arrival_s"])
    np.maximum.at(end_s, conversation, requests["ended_s"])

    work = np.zeros(count)
    for kind in ("prompt_tokens", "output_tokens"):
        tokens = np.bincount(conversation, requests[kind])
        work += tokens * count / max(tokens.sum(), 1) / 2
    # A client cannot see a prefill, so to it all the time before the first token is waiting.
    served_s = np.nan_to_num(requests["prefill_s"]) + requests["decode_s"]
    waiting_s = np.bincount(conversation, requests["ended_s"] - requests["arrival_s"] - served_s)
    return _Conversations(start_s, end_s, work, waiting_s.astype(float))


def _in_system(
    conversations: _Conversations, weights: NDArray[Any], edges_s: NDArray[Any]
) -> NDArray[np.float64]:
    """The weight of the conversations that are under way, averaged between each two edges."""
    arrived = time_since(conversations.start_s, edges_s, weights)
    left = time_since(conversations.end_s, edges_s, weights)
    return np.asarray(np.diff(arrived - left) / np.diff(edges_s))


def _keeps_growing(series: NDArray[np.float64], conversations: _Conversations) -> bool:
    """Whether its last tenth is all well above its first quarter. A burst that drains is not."""
    first = series[: BINS // 4]
    last = series[-BINS // 10 :]
    least_gain = max(GROWING * conversations.noise, MIN_EXCESS * len(conversations.work))
    return bool(last.min() - first.mean() > least_gain)


def _load_varies(conversations: _Conversations) -> bool:
    """Whether some eighth of the time has far more or far fewer arrivals than the mean."""
    counts, _ = np.histogram(conversations.start_s, bins=8)
    mean = counts.mean()
    by_chance = 4 * np.sqrt(mean)
    return bool(np.abs(counts - mean).max() > max(VARYING * mean, by_chance))


def _has_settled(
    backlog: NDArray[np.float64], waiting: NDArray[np.float64], conversations: _Conversations
) -> bool:
    """Whether, after the warm-up, the backlog has stopped rising and the queue keeps a level."""
    earlier, later = _means(backlog, parts=2)
    between_middles = len(backlog) / BINS / 2  # as a share of the arrivals
    by_chance = RISING * conversations.noise * np.sqrt(between_middles)
    least_rise = max(by_chance, MIN_EXCESS * between_middles * len(conversations.work))
    wanders = _means(waiting, parts=8).std() > WANDERING * conversations.noise
    return bool(later - earlier <= least_rise and not wanders)


def _least_time_s(results: Results) -> float:
    """How long each replica would need for the run's work, even if batches had no bound.

    That is its time in steps without their fixed cost, for which the shortest step stands.
    """
    steps = results.plans["steps"]
    if not len(steps):
        return 0.0
    durations_ns = results.plan_durations_ns()
    fixed_ns = (durations_ns / steps).min() * steps.sum()
    return float(durations_ns.sum() - fixed_ns) / results.replicas / NS_PER_S


def _means(series: NDArray[np.float64], parts: int) -> NDArray[np.float64]:
    return np.array([part.mean() for part in np.array_split(series, parts)])
