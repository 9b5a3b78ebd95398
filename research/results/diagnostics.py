"""Signs of trouble in a table of requests: unfair service, and requests that failed."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from research.results.history import Table

OUTPUT_WEIGHT = 2.0  # the service in an output token, where a prompt token is 1


def rows_by_label(labels: NDArray[Any]) -> dict[str, list[int]]:
    """The rows that have each label, with the labels sorted. Empty if all have the same."""
    if (labels == labels[0]).all():
        return {}
    groups = defaultdict(list)
    for row, label in enumerate(labels):
        groups[label].append(row)
    return dict(sorted(groups.items()))


def fairness(requests: Table, chosen: NDArray[np.bool_]) -> float | None:
    """Jain's index of the service that tenants got for the chosen requests. None for one tenant.

    It counts until the first of them had no work left: over a whole run every tenant gets what
    it asked for, whatever the policy.
    """
    columns = ("tenant", "prompt_tokens", "output_tokens", "finished_s", "ended_s")
    requests = {name: requests[name][chosen] for name in columns}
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
