"""Latencies in a fixed room, so that a sweep holds only one run's requests at a time."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from research.results.history import Table
from research.results.window import Window

SKETCHED = ("ttft_s", "tpot_s", "e2e_s")
PERCENTS = np.linspace(0, 100, 401)


class Sketch(NamedTuple):
    requests: int
    percentiles: NDArray[Any]  # at `PERCENTS`


Sketches = dict[str, Sketch]  # for each of `SKETCHED` that some request has


def sketch_latencies(requests: Table, window: Window) -> Sketches:
    """Sketches the latencies of the finished requests that arrived in the window."""
    counted = window.holds(requests["arrival_s"]) & (requests["status"] == "finished")
    sketches = {}
    for name in SKETCHED:
        values = requests[name][counted & ~np.isnan(requests[name])]
        if len(values):
            sketches[name] = Sketch(len(values), np.percentile(values, PERCENTS))
    return sketches


def pooled(sketches: list[Sketch]) -> NDArray[Any]:
    """Returns the percentiles of the requests of several runs together, at `PERCENTS`."""
    values = np.concatenate([sketch.percentiles for sketch in sketches])
    weights = np.repeat([sketch.requests for sketch in sketches], len(PERCENTS))
    return np.asarray(np.percentile(values, PERCENTS, weights=weights, method="inverted_cdf"))
