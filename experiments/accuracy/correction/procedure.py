"""Fits on two thirds of the measurements, tests on the rest, and makes the profile if it passes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

from experiments.accuracy.correction import causes, holdout, limits
from experiments.accuracy.correction.fitting import fit_constants
from experiments.accuracy.correction.holdout import Split
from experiments.accuracy.correction.replays import Error, Replay, errors_of
from experiments.accuracy.measurements import Measurement
from experiments.accuracy.scores import NUDGES, WEIGHTS
from experiments.reports import wording
from research.errors import InputError
from simulator.cost.profile import Correction, Overheads, Profile

Errors = Mapping[str, Error]

# To count as better, a fit must take this share off the error on what was left out, and this much.
LEAST_SHARE_GAINED = 0.1
LEAST_GAIN = 0.002
NOTABLE_FRONTEND_S = 0.1
NOTABLE_SHARE_OF_LIMIT = 0.25  # by which one run's error may exceed the one that is shown
MARKS_PER_RUN = 64


class Trial:
    """One attempt to correct a profile. `constants` are what it would write."""

    def __init__(
        self,
        start: Profile | None,
        runs: Sequence[Measurement],
        names: Sequence[str],
        max_factor: float | None = None,
    ) -> None:
        """Raises an `InputError` for runs that allow no fit. Without `start`, it takes theirs."""
        if not names or not set(names) <= set(NUDGES):
            raise InputError(
                f"calibrate.fit must be a list of some of {', '.join(NUDGES)}, not {list(names)}"
            )
        holdout.check_together(runs)
        self.start = start or runs[0].profile()
        self._replays = [Replay(run, self.start) for run in runs]
        for replay in self._replays:
            causes.check_unit(replay)
            holdout.check_requests(replay)
        self._limits = limits.limits_for(self._replays, max_factor)
        self.split: Split = holdout.split(self._replays)

        old = self.start.overheads
        self.fitted = fit_constants(self.split.fitted, old, list(dict.fromkeys(names)))
        self.error_before = errors_of(self.split.left_out, old)
        self.error_fitted = errors_of(self.split.left_out, self.fitted)
        self.is_better = _is_better(self.error_fitted, self.error_before, self._limits)
        self.constants = self.fitted if self.is_better else old
        self.error_after = self.error_fitted if self.is_better else self.error_before
        parts = [*self.split.fitted, *self.split.left_out]
        self._errors_by_part = {part: errors_of([part], self.constants) for part in parts}
        # Then nothing is truly left out.
        self.was_seen = any(p.replay.run.was_fitted_by(self.start) for p in self.split.left_out)
        self._times_before = limits.typical_times(self._replays, old)
        self._times_after = limits.typical_times(self._replays, self.constants)
        self._factor = self._times_after.decode_step / self._times_before.decode_step
        self._is_large = not 1 / causes.NOTABLE < self._factor < causes.NOTABLE
        # A large correction is expected of an estimate, and a user may vouch for one.
        self._expects_small = max_factor is None and self._limits == limits.MEASURED_GPU

    def profile(self) -> Profile:
        """Returns the corrected profile, or raises an `InputError` that says why there is none."""
        self._check()
        self._check_each_part()
        start = self.start
        name = start.name if start.calibrated else self._replays[0].run.setup.labels.hardware
        source = start.source if start.calibrated else f"scaled from {start.source}"
        verb = "corrected to" if self.is_better else "left unchanged by"
        runs = "1 run" if len(self._replays) == 1 else f"{len(self._replays)} runs"
        fitted_runs = [part.replay.run.fingerprint for part in self.split.fitted if self.is_better]
        return replace(
            start,
            name=f"{name}, {'corrected' if self.is_better else 'checked'}",
            source=f"{source}; {verb} {runs}",
            calibrated=True,
            overheads=self.constants,
            fitted_range=start.fitted_range if start.calibrated else self._reach(),
            held_out_error=self._held_out_error(),
            fitted_runs=list(dict.fromkeys([*start.fitted_runs, *fitted_runs])),
            correction=self._record(),
        )

    def doubts(self) -> list[str]:
        """Returns what the user should know about a profile that passed."""
        doubts = []
        if self.was_seen:
            doubts.append(
                f"profile {self.start.name} was already fitted to these measurements, "
                "so the errors flatter it, and are not stored as held-out ones"
            )
        if missed := self._missed():
            doubts.append(f"the errors are larger on some loads: {missed}. {causes.OF_ONE_LOAD}")
        if holdout.is_scant(self._replays):
            doubts.append("so few requests make a rough test; a few hundred are better")
        if self._is_large:
            doubts.append(
                f"decode steps now take {wording.times(self._factor)} as long, which is a lot: "
                f"check that the server was {causes.simulated_as(self._replays[0].run)}"
            )
        if self._times_after.frontend - self._times_before.frontend > NOTABLE_FRONTEND_S:
            doubts.append(
                f"the front end now takes {wording.seconds(self._times_after.frontend)}. Unless "
                "the client was far away, that may be a queue: check policy.max_batch_size"
            )
        if self.is_better and len(self._replays) == 1:
            doubts.append(
                "one run tests one load, at which a constant may stand in for another; "
                f"{holdout.ONE_IN} runs from light to heavy load tell them apart"
            )
        return doubts

    def _worst(self, metric: str) -> tuple[float, str]:
        """Returns the largest systematic error of any part, and that part's description."""
        return max(
            (errors[metric].systematic, part.description)
            for part, errors in self._errors_by_part.items()
            if metric in errors
        )

    def _missed(self) -> str:
        """Words the errors that those on what was left out would hide."""
        missed = []
        for metric, shown in self.error_after.items():
            error, where = self._worst(metric)
            if error - shown.of_mean > NOTABLE_SHARE_OF_LIMIT * self._limits.most_error(metric):
                missed.append(f"{wording.LATENCIES[metric]} is off by {error:.0%} on {where}")
        return "; ".join(missed)

    def _check(self) -> None:
        times = (self._times_before, self._times_after, self._limits)
        speeds = list(limits.wrong_speeds(*times)) or list(self._other_hardware())
        others = [
            *limits.slow_frontend(*times),
            *limits.poor_errors(self.error_after, self._limits),
        ]
        if self.is_better:
            others += limits.beyond_datasheet(self._replays[0], self.constants)
        if not speeds and not others:
            return
        parts = self._errors_by_part
        worst = max(parts, key=lambda part: _total(errors_of([part], self.start.overheads))).replay
        refusal = _refusal(speeds + others, worst.run, causes.likely_causes(worst))
        if not others:
            refusal += "\nIf the settings are right, set calibrate.max_factor to allow the change"
        raise InputError(refusal)

    def _check_each_part(self) -> None:
        errors = self._errors_by_part
        if reasons := list(limits.unexplained(errors, self._limits)):
            worst = max(errors, key=lambda part: _total(errors[part])).replay
            likely = [causes.OF_ONE_LOAD, *causes.likely_causes(worst)]
            raise InputError(_refusal(reasons, worst.run, likely))

    def _other_hardware(self) -> Iterator[str]:
        """Yields a reason if a large correction only makes this hardware look like another."""
        if not (self._is_large and self._expects_small):
            return
        first, *rest = self._replays
        others = causes.hardware_that_fits(first)
        for replay in rest:
            others = [each for each in others if each in causes.hardware_that_fits(replay)]
        if others:
            yield (
                f"a decode step would take {wording.times(self._factor)} as long, "
                f"while {' or '.join(others)} needs no correction"
            )

    def _held_out_error(self) -> dict[str, float]:
        """Its errors on whole runs hold only for the constants that it had."""
        errors = dict(self.start.held_out_error)
        if self.is_better:
            errors = {k: v for k, v in errors.items() if not k.startswith(("mean_", "worst_"))}
        if not self.was_seen:
            for metric, error in self.error_after.items():
                errors[f"mean_{metric} on what was left out"] = round(error.of_mean, 4)
        return errors

    def _reach(self) -> dict[str, float]:
        reaches = [replay.reach for replay in self._replays]
        return {name: float(max(reach[name] for reach in reaches)) for name in reaches[0]}

    def _record(self) -> Correction:
        marks = list(self.start.correction.fitted_requests) if self.start.correction else []
        for part in self.split.fitted if self.is_better else []:
            own = {part.replay.run.request_marks[row] for row in part.rows} - {""}
            marks += sorted(own)[:MARKS_PER_RUN]  # they are hashes, so this is a fair sample
        worst = {f"worst_{metric}": round(self._worst(metric)[0], 4) for metric in self.error_after}
        return Correction(
            fitted_to=[part.description for part in self.split.fitted],
            left_out=[part.description for part in self.split.left_out],
            left_out_was_seen=self.was_seen,
            changed_from=changed(self.start.overheads, self.constants),
            error_before=_flat(self.error_before),
            error_after=_flat(self.error_after) | worst,
            fitted_requests=list(dict.fromkeys(marks)),
        )


def changed(old: Overheads, new: Overheads) -> dict[str, float]:
    """Returns the old value of each constant that differs."""
    return {name: value for name, value in asdict(old).items() if value != getattr(new, name)}


def _refusal(reasons: list[str], run: Measurement, likely_causes: list[str]) -> str:
    lines = [
        "no profile is written, because",
        *(f"  - {reason}" for reason in reasons),
        f"{run.name} was simulated as {causes.simulated_as(run)}. Likely causes:",
        *(f"  - {cause}" for cause in likely_causes),
    ]
    return "\n".join(lines)


def _is_better(after: Errors, before: Errors, within: limits.Limits) -> bool:
    gain = _total(before) - _total(after)
    if any(limits.poor_errors(before, within)):  # keeping the old constants is then no option
        return gain > 0
    return gain > max(LEAST_SHARE_GAINED * _total(before), LEAST_GAIN)


def _total(errors: Errors) -> float:
    """Returns the weighted mean of all the errors."""
    weighted = sum(WEIGHTS[metric] * sum(error) / len(error) for metric, error in errors.items())
    return weighted / sum(WEIGHTS[metric] for metric in errors)


def _flat(errors: Errors) -> dict[str, float]:
    flat = {}
    for metric, error in errors.items():
        flat[f"mean_{metric}"] = round(error.of_mean, 4)
        flat[f"per_request_{metric}"] = round(error.per_request, 4)
    return flat
