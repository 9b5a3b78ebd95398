"""Makes the profile of an attempt that passes, with a record of how it was tested."""

from dataclasses import replace

from experiments.accuracy.correction import verdict
from experiments.accuracy.correction.procedure import Attempt, changed
from experiments.accuracy.correction.replays import Errors, Part, Replay
from simulator.cost.profile import Correction, Profile

MARKS_PER_RUN = 64


def corrected_profile(attempt: Attempt) -> Profile:
    """Raises an `InputError` that says why, if the attempt deserves no profile."""
    verdict.check(attempt)
    start = attempt.start
    replays = attempt.replays
    if not start.calibrated:  # a scaled profile now has measurements of its own GPU
        start = replace(
            start,
            name=replays[0].run.setup.labels.hardware,
            source=f"scaled from {start.source}",
            calibrated=True,
            fitted_range=_reach(replays),
        )
    outcome = "corrected" if attempt.is_better else "checked"
    verb = "corrected to" if attempt.is_better else "left unchanged by"
    runs = "1 run" if len(replays) == 1 else f"{len(replays)} runs"
    fingerprints = [part.replay.run.fingerprint for part in _behind_constants(attempt)]
    return replace(
        start,
        name=f"{start.name}, {outcome}",
        source=f"{start.source}; {verb} {runs}",
        overheads=attempt.constants,
        held_out_error=_held_out_error(attempt),
        fitted_runs=list(dict.fromkeys([*start.fitted_runs, *fingerprints])),
        correction=_correction(attempt),
    )


def _behind_constants(attempt: Attempt) -> list[Part]:
    return attempt.split.fitted if attempt.is_better else []


def _reach(replays: list[Replay]) -> dict[str, float]:
    reaches = [replay.reach for replay in replays]
    return {name: float(max(reach[name] for reach in reaches)) for name in reaches[0]}


def _held_out_error(attempt: Attempt) -> dict[str, float]:
    """The starting profile's errors on whole runs hold only for the constants that it had."""
    errors = {}
    for name, value in attempt.start.held_out_error.items():
        is_of_runs = name.startswith(("mean_", "worst_"))
        if not (is_of_runs and attempt.is_better):
            errors[name] = value
    if not attempt.was_seen:
        for metric, error in attempt.error_after.items():
            errors[f"mean_{metric} on what was left out"] = round(error.of_mean, 4)
    return errors


def _correction(attempt: Attempt) -> Correction:
    error_after = _flat(attempt.error_after)
    for metric in attempt.error_after:
        error, _ = attempt.worst(metric)
        error_after[f"worst_{metric}"] = round(error, 4)
    return Correction(
        fitted_to=[part.description for part in attempt.split.fitted],
        left_out=[part.description for part in attempt.split.left_out],
        left_out_was_seen=attempt.was_seen,
        changed_from=changed(attempt.start.overheads, attempt.constants),
        error_before=_flat(attempt.error_before),
        error_after=error_after,
        fitted_requests=_fitted_requests(attempt),
    )


def _fitted_requests(attempt: Attempt) -> list[str]:
    earlier = attempt.start.correction
    marks = list(earlier.fitted_requests) if earlier else []
    for part in _behind_constants(attempt):
        own = {part.replay.run.request_marks[row] for row in part.rows} - {""}
        marks += sorted(own)[:MARKS_PER_RUN]  # they are hashes, so this is a fair sample
    return list(dict.fromkeys(marks))


def _flat(errors: Errors) -> dict[str, float]:
    flat = {}
    for metric, error in errors.items():
        flat[f"mean_{metric}"] = round(error.of_mean, 4)
        flat[f"per_request_{metric}"] = round(error.per_request, 4)
    return flat
