"""Signs of trouble in a table of requests: unfair service, overload, and requests that failed."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.results.tables import Table

OUTPUT_WEIGHT = 2.0  # the service in an output token, where a prompt token is 1

# What it takes to call a run overloaded. At 2% over capacity, 2% of arrivals add to the queue.
MIN_ARRIVALS = 20
MIN_EXCESS = 0.02
MIN_GROWTH = 3


def rows_by_label(labels: NDArray[Any]) -> dict[str, list[int]]:
    """The rows that have each label, with the labels sorted. Empty if all have the same."""
    if (labels == labels[0]).all():
        return {}
    groups = defaultdict(list)
    for row, label in enumerate(labels):
        groups[label].append(row)
    return dict(sorted(groups.items()))


def fairness(requests: Table) -> float | None:
    """Jain's index of the service that tenants got, or None if there is only one.

    It counts until the first of them had no work left: over a whole run every tenant gets what
    it asked for, whatever the policy.
    """
    groups = list(rows_by_label(requests["tenant"]).values())
    if not groups:
        return None
    cutoff_s = min(requests["ended_s"][rows].max() for rows in groups)
    asked = requests["prompt_tokens"] + OUTPUT_WEIGHT * requests["output_tokens"]
    service = np.where(requests["finished_s"] <= cutoff_s, asked, 0.0)
    served = np.array([service[rows].sum() for rows in groups])
    if not served.any():
        return None
    return float(served.sum() ** 2 / (len(served) * (served**2).sum()))


def queue_grows(requests: Table) -> bool:
    """Whether arrivals found an ever longer queue, as when work comes faster than it is done."""
    arrived = np.sort(requests["arrival_s"])
    if len(arrived) < MIN_ARRIVALS or arrived[-1] == arrived[0]:
        return False
    started = np.sort(requests["arrival_s"] + _waited_s(requests))
    waiting = np.arange(len(arrived)) - np.searchsorted(started, arrived)
    quarters = [part.mean() for part in np.array_split(waiting, 4)]
    first, _, third, last = quarters
    # Three quarters of the arrivals lie between the middles of the first quarter and the last.
    grew = last - first > max(MIN_EXCESS * 0.75 * len(arrived), MIN_GROWTH)
    # A burst that drains again does not count.
    return bool(grew and last == max(quarters) and third > first)


def _waited_s(requests: Table) -> NDArray[np.float64]:
    # After a hand-off, a request queues once more, for room on its decode replica.
    handed_off = ~np.isnan(requests["prefill_replica"])
    waited_s = requests["queue_s"] + np.where(handed_off, requests["stall_s"], 0.0)
    # A client cannot see the queue, only the time to the first token.
    return np.where(np.isnan(waited_s), np.nan_to_num(requests["ttft_s"]), waited_s)


def unfinished(requests: Table) -> dict[str, int]:
    """How many requests ended in each other way than finishing, keyed by the first and why."""
    rows = np.flatnonzero(requests["status"] != "finished")
    statuses, firsts, counts = np.unique(
        requests["status"][rows], return_index=True, return_counts=True
    )
    examples = {}
    for status, row, count in zip(statuses, rows[firsts], counts, strict=True):
        ending = status.replace("_", " ")
        example = f"request {requests['id'][row]} ({ending}): {requests['reason'][row]}"
        examples[example] = int(count)
    return examples
