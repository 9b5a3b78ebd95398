"""Refuses an attempt that is outside the limits, or says what is doubtful about one within them."""

from collections.abc import Iterator

from experiments.accuracy.correction import causes, holdout, limits
from experiments.accuracy.correction.procedure import Attempt
from experiments.accuracy.correction.replays import Replay, Times, errors_of, total_error
from experiments.reports import wording
from research.errors import InputError
from simulator.cost.frontend import FrontendSettings

NOTABLE_FRONTEND_S = 0.1
NOTABLE_SHARE_OF_LIMIT = 0.25  # by which one run's error may exceed the one that is shown


def check(attempt: Attempt) -> None:
    """Raises an `InputError` that says why no profile should be made, and the likely causes."""
    _check_as_a_whole(attempt)
    _check_each_part(attempt)


def doubts(attempt: Attempt) -> Iterator[str]:
    """Yields what the user should know about an attempt that passed."""
    before, after = _times(attempt)
    factor = after.decode_step / before.decode_step
    if attempt.was_seen:
        yield (
            f"profile {attempt.start.name} was already fitted to these measurements, "
            "so the errors flatter it, and are not stored as held-out ones"
        )
    if hidden := "; ".join(_hidden_errors(attempt)):
        yield f"the errors are larger on some loads: {hidden}. {causes.OF_ONE_LOAD}"
    if holdout.is_scant(attempt.replays):
        yield "so few requests make a rough test; a few hundred are better"
    if causes.is_notable(factor):
        yield (
            f"decode steps now take {wording.times(factor)} as long, which is a lot: "
            f"check that the server was {causes.simulated_as(attempt.replays[0].run)}"
        )
    if after.frontend - before.frontend > NOTABLE_FRONTEND_S:
        yield (
            f"the front end now takes {wording.seconds(after.frontend)}. Unless "
            "the client was far away, that may be a queue: check policy.max_batch_size"
        )
    if any(replay.run.setup.settings.frontend != FrontendSettings() for replay in attempt.replays):
        yield (
            "frontend.* stood in for the profile's front end, and is not stored in it; "
            "the errors hold only if you give it again with this profile"
        )
    if attempt.is_better and len(attempt.replays) == 1:
        yield (
            "one run tests one load, at which a constant may stand in for another; "
            f"{holdout.ONE_IN} runs from light to heavy load tell them apart"
        )


def _times(attempt: Attempt) -> tuple[Times, Times]:
    """Returns the typical times before the correction, and after it."""
    before = limits.typical_times(attempt.replays, attempt.start.overheads)
    return before, limits.typical_times(attempt.replays, attempt.constants)


def _hidden_errors(attempt: Attempt) -> Iterator[str]:
    """Words the errors that those on what was left out would hide."""
    for metric, shown in attempt.error_after.items():
        error, where = attempt.worst(metric)
        if error - shown.of_mean > NOTABLE_SHARE_OF_LIMIT * attempt.limits.most_error(metric):
            yield f"{wording.LATENCIES[metric]} is off by {error:.0%} on {where}"


def _check_as_a_whole(attempt: Attempt) -> None:
    before, after = _times(attempt)
    speeds = list(limits.wrong_speeds(before, after, attempt.limits))
    if not speeds and attempt.limits.expects_small_change:
        speeds += _other_hardware(attempt.replays, after.decode_step / before.decode_step)
    others = [
        *limits.slow_frontend(before, after, attempt.limits),
        *limits.poor_errors(attempt.error_after, attempt.limits),
    ]
    if attempt.is_better:
        others += limits.beyond_datasheet(attempt.replays[0], attempt.constants)
    if not speeds and not others:
        return
    old = attempt.start.overheads
    worst = max(attempt.errors_by_part, key=lambda part: total_error(errors_of([part], old)))
    refusal = _refusal(speeds + others, worst.replay, causes.likely_causes(worst.replay))
    if not others:
        refusal += "\nIf the settings are right, set calibrate.max_factor to allow the change"
    raise InputError(refusal)


def _check_each_part(attempt: Attempt) -> None:
    errors = attempt.errors_by_part
    if reasons := list(limits.unexplained(errors, attempt.limits)):
        worst = max(errors, key=lambda part: total_error(errors[part]))
        likely = [causes.OF_ONE_LOAD, *causes.likely_causes(worst.replay)]
        raise InputError(_refusal(reasons, worst.replay, likely))


def _other_hardware(replays: list[Replay], factor: float) -> Iterator[str]:
    """Yields a reason if a large correction only makes this hardware look like another."""
    if not causes.is_notable(factor):
        return
    others = causes.hardware_that_fits(replays[0])
    for replay in replays[1:]:
        others = [each for each in others if each in causes.hardware_that_fits(replay)]
    if others:
        yield (
            f"a decode step would take {wording.times(factor)} as long, "
            f"while {' or '.join(others)} needs no correction"
        )


def _refusal(reasons: list[str], worst: Replay, likely_causes: list[str]) -> str:
    lines = [
        "no profile is written, because",
        *(f"  - {reason}" for reason in reasons),
        f"{worst.run.name} was simulated as {causes.simulated_as(worst.run)}. Likely causes:",
        *(f"  - {cause}" for cause in likely_causes),
    ]
    return "\n".join(lines)
