"""What a believable correction stays within. docs/accuracy.md has the evidence for each limit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from experiments.accuracy.correction.replays import Errors, Part, Replay, Times
from experiments.config.gpus import FIT_MARGIN
from experiments.reports import wording
from simulator.cost.caveats import untimed_parts
from simulator.cost.hardware import GPU
from simulator.cost.profile import Overheads


class Limits(NamedTuple):
    factor: float  # by which a step may be slower or faster than the starting profile has it
    frontend_s: float  # that may be added to a request
    error: float  # in TPOT and E2E, on what was left out
    ttft_error: float
    run_error: float  # in TPOT and E2E, on any one run
    # Then a large change is refused if other hardware explains the runs as they are.
    expects_small_change: bool = False

    def most_error(self, metric: str) -> float:
        return self.ttft_error if metric == "ttft_s" else self.error


ESTIMATED_GPU = Limits(factor=2, frontend_s=0.5, error=0.2, ttft_error=0.5, run_error=0.3)
MEASURED_GPU = ESTIMATED_GPU._replace(factor=1.4, expects_small_change=True)
# Another server has other kernels than our engine's, and shares its cores with the client.
ENGINE = Limits(factor=5, frontend_s=2.5, error=0.4, ttft_error=0.75, run_error=0.5)


def limits_for(replays: Sequence[Replay], max_factor: float | None) -> Limits:
    profile = replays[0].profile
    limits = MEASURED_GPU
    if profile.device:
        limits = ENGINE
    elif not profile.calibrated or any(untimed_parts(r.run.setup.shape, profile) for r in replays):
        limits = ESTIMATED_GPU
    if max_factor:  # the user vouches for a large change
        return limits._replace(factor=max_factor, expects_small_change=False)
    return limits


def typical_times(replays: Sequence[Replay], constants: Overheads) -> Times:
    return Times(*np.mean([replay.times(constants) for replay in replays], axis=0).tolist())


def wrong_speeds(before: Times, after: Times, limits: Limits) -> Iterator[str]:
    """Constants can stand in for each other, so they are judged by the step times they give."""
    steps = {
        "decode": (before.decode_step, after.decode_step),
        "prompt": (before.prompt_step, after.prompt_step),
    }
    for kind, (old_s, new_s) in steps.items():
        if not 1 / limits.factor <= new_s / old_s <= limits.factor:
            yield (
                f"a {kind} step would take {wording.seconds(new_s)}, which is "
                f"{wording.times(new_s / old_s)} the profile's {wording.seconds(old_s)}; "
                f"{wording.times(1 / limits.factor)} to {wording.times(limits.factor)} is plausible"
            )


def slow_frontend(before: Times, after: Times, limits: Limits) -> Iterator[str]:
    if after.frontend - before.frontend > limits.frontend_s:
        yield (
            f"each request would spend {wording.seconds(after.frontend)} in the front end; "
            f"up to {wording.seconds(before.frontend + limits.frontend_s)} is plausible"
        )


def beyond_datasheet(replay: Replay, constants: Overheads) -> Iterator[str]:
    gpu = replay.run.setup.settings.hardware
    if replay.profile.device or not isinstance(gpu, GPU):
        return
    for name, reached in replace(replay.profile, overheads=constants).speeds().items():
        if reached > FIT_MARGIN * getattr(gpu, name):
            yield (
                f"its kernels would reach {reached:,.0f}, "
                f"where hardware.{name} is {getattr(gpu, name):,g}"
            )


def poor_errors(errors: Errors, limits: Limits) -> Iterator[str]:
    for metric, error in errors.items():
        label = wording.LATENCIES[metric]
        most = limits.most_error(metric)
        allowed = f"on what was left out; up to {most:.0%} is accepted"
        if error.of_mean > most:
            yield f"mean {label} is off by {error.of_mean:.0%} {allowed}"
        # One request's TTFT and TPOT depend too much on which prompts it happens to meet.
        elif error.per_request > most and metric == "e2e_s":
            yield f"the median request's {label} is off by {error.per_request:.0%} {allowed}"


def unexplained(errors: Mapping[Part, Errors], limits: Limits) -> Iterator[str]:
    """What was left out is of only some loads, and a fit can miss another altogether."""
    for part, of_part in errors.items():
        for metric, error in of_part.items():
            # One real run's TTFT can be twice the simulated one, though the profile is right.
            if metric != "ttft_s" and error.systematic > limits.run_error:
                yield (
                    f"{wording.LATENCIES[metric]} is off by {error.systematic:.0%} on "
                    f"{part.description}; up to {limits.run_error:.0%} is accepted"
                )
