"""Checks that runs can be fitted together, and sets a third of them aside."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from experiments.accuracy.correction.replays import Part, Replay
from experiments.accuracy.measurements import Measurement
from research.errors import InputError

ONE_IN = 3  # runs, or requests of a run, is left out
FEWEST_REQUESTS = 12
AMPLE_REQUESTS = 60
MOST_UNMATCHED = 0.1  # the share of a run's requests that may finish on just one side


class Split(NamedTuple):
    fitted: list[Part]
    left_out: list[Part]


def check_together(runs: Sequence[Measurement]) -> None:
    """Raises an `InputError` unless the runs are different ones, and of one device."""
    devices = {(run.setup.labels.hardware, run.setup.settings.hardware.profile) for run in runs}
    if len(devices) > 1:
        named = sorted(f"hardware={name} with profile {profile}" for name, profile in devices)
        raise InputError(
            f"a profile is of one device, but calibrate.runs has {', '.join(named)}; "
            "calibrate each by itself"
        )
    for one, other in combinations(runs, 2):
        if one.fingerprint == other.fingerprint or one.has_some_of(other.request_marks):
            raise InputError(
                f"{one.name} and {other.name} have the same requests with the same latencies, "
                "so neither could test a fit to the other; give each run once"
            )


def check_requests(replay: Replay) -> None:
    """Raises an `InputError` if too few requests finished, or not those that do when simulated."""
    run = replay.run
    if run.group:
        return
    measured = ~np.isnan(run.measured["e2e_s"])
    simulated = ~np.isnan(replay.uncorrected["e2e_s"])
    total = len(measured) + run.lost
    failed = 0 if run.known_load else np.sum(simulated & ~measured)
    if failed + run.lost > MOST_UNMATCHED * total:
        remedy = "give the limit that turned them away, such as admission.max_queue"
        if run.lost > failed:
            remedy = (
                "leave them out if they were refused at once: +workload.where.status=success "
                "does that in a benchmark's or a gateway's file"
            )
        raise InputError(
            f"{failed + run.lost:,} of the {total:,} requests of {run.name} did not finish, so the "
            f"load on the server is unknown. Measure a load that it can serve, or {remedy}"
        )
    refused = np.sum(measured & ~simulated)
    if refused > MOST_UNMATCHED * total:
        raise InputError(
            f"{refused:,} of the {total:,} requests of {run.name} finished on the server but not "
            "in the simulator. Check model=, its context, the size of the KV pool and admission"
        )
    if failed or refused:
        run.setup.notice(
            f"{failed + refused:,} of the {total:,} requests of {run.name} are not compared, "
            "since they did not finish both on the server and in the simulator"
        )
    compared = len(_compared_rows(replay))
    if compared < FEWEST_REQUESTS:
        raise InputError(
            f"{run.name} has too few requests to fit some and test on the rest: {compared} "
            f"finished, and it takes {FEWEST_REQUESTS}. A few hundred are better"
        )


def split(replays: Sequence[Replay]) -> Split:
    """Leaves out whole runs if there are enough, and otherwise the end of each.

    Requests that overlap share their steps, so a random third would be no test.
    """
    fitted: list[Part] = []
    left_out: list[Part] = []
    for index, replay in enumerate(replays):
        run = replay.run
        rows = _compared_rows(replay)
        if len(replays) >= ONE_IN:
            side = left_out if index % ONE_IN == 1 else fitted
            side.append(Part(replay, rows, f"{run.group}: {run.name}" if run.group else run.name))
            continue
        if run.group:
            raise InputError(
                f"{run.name} gives only means, so it takes {ONE_IN} runs to leave one out"
            )
        first, last = np.split(rows, [len(rows) - len(rows) // ONE_IN])
        of_run = f"of the {len(rows):,} finished requests of {run.name}"
        fitted.append(Part(replay, first, f"the first {len(first):,} {of_run}"))
        left_out.append(Part(replay, last, f"the last {len(last):,} {of_run}"))
    return Split(fitted, left_out)


def is_scant(replays: Sequence[Replay]) -> bool:
    return sum(len(replay.order) for replay in replays) < AMPLE_REQUESTS


def _compared_rows(replay: Replay) -> np.ndarray:
    if replay.run.group:
        return np.array([0])
    on_both = ~np.isnan(replay.run.measured["e2e_s"] + replay.uncorrected["e2e_s"])
    return np.asarray(replay.order[on_both[replay.order]])
