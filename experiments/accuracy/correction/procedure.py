"""Fits on two thirds of the measurements, and tests on the rest."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

from experiments.accuracy.constants import NUDGES
from experiments.accuracy.correction import causes, holdout
from experiments.accuracy.correction.fitting import fit_constants
from experiments.accuracy.correction.holdout import Split
from experiments.accuracy.correction.limits import Limits, limits_for, poor_errors
from experiments.accuracy.correction.replays import Errors, Part, Replay, errors_of, total_error
from experiments.accuracy.measurements import Measurement
from research.errors import InputError
from simulator.cost.profile import Overheads, Profile

# To count as better, a fit must take this share off the error on what was left out, and this much.
LEAST_SHARE_GAINED = 0.1
LEAST_GAIN = 0.002


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """A fit, and its errors on what was left out. It may yet be refused."""

    start: Profile
    replays: list[Replay]
    split: Split
    limits: Limits
    fitted: Overheads
    error_before: Errors
    error_fitted: Errors

    @property
    def is_better(self) -> bool:
        before = total_error(self.error_before)
        gain = before - total_error(self.error_fitted)
        if any(poor_errors(self.error_before, self.limits)):  # the old constants are no option
            return gain > 0
        return gain > max(LEAST_SHARE_GAINED * before, LEAST_GAIN)

    @property
    def constants(self) -> Overheads:
        """Those that its profile would have."""
        return self.fitted if self.is_better else self.start.overheads

    @property
    def error_after(self) -> Errors:
        """Of `constants`, on what was left out."""
        return self.error_fitted if self.is_better else self.error_before

    @property
    def was_seen(self) -> bool:
        """Whether the starting profile was fitted to what is left out, which is then no test."""
        return any(part.replay.run.was_fitted_by(self.start) for part in self.split.left_out)

    @cached_property
    def errors_by_part(self) -> dict[Part, Errors]:
        """Of `constants`, on what was fitted as well as on what was left out."""
        parts = [*self.split.fitted, *self.split.left_out]
        return {part: errors_of([part], self.constants) for part in parts}

    def worst(self, metric: str) -> tuple[float, str]:
        """Returns the largest systematic error of any part, and that part's description."""
        return max(
            (errors[metric].systematic, part.description)
            for part, errors in self.errors_by_part.items()
            if metric in errors
        )


def attempt_correction(
    runs: Sequence[Measurement],
    names: Sequence[str],
    start: Profile | None = None,
    max_factor: float | None = None,
) -> Attempt:
    """Fits the named constants of `start`, or else of the runs' own profile.

    Raises an `InputError` for runs that allow no fit.
    """
    if not names or not set(names) <= set(NUDGES):
        raise InputError(
            f"calibrate.fit must be a list of some of {', '.join(NUDGES)}, not {list(names)}"
        )
    holdout.check_together(runs)
    start = start or runs[0].profile()
    replays = [Replay(run, start) for run in runs]
    for replay in replays:
        causes.check_unit(replay)
        holdout.check_requests(replay)
    split = holdout.split(replays)
    fitted = fit_constants(split.fitted, start.overheads, list(dict.fromkeys(names)))
    return Attempt(
        start=start,
        replays=replays,
        split=split,
        limits=limits_for(replays, max_factor),
        fitted=fitted,
        error_before=errors_of(split.left_out, start.overheads),
        error_fitted=errors_of(split.left_out, fitted),
    )


def changed(old: Overheads, new: Overheads) -> dict[str, float]:
    """Returns the old value of each constant that differs."""
    return {name: value for name, value in asdict(old).items() if value != getattr(new, name)}
