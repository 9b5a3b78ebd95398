"""`python -m experiments.calibrate`: a profile, from the engine, operator tables or real runs."""

from contextlib import closing
from dataclasses import asdict
from math import nan
from pathlib import Path

from experiments import cli, folder
from experiments.accuracy.correction.procedure import Attempt, attempt_correction, changed
from experiments.accuracy.correction.record import corrected_profile
from experiments.accuracy.correction.replays import Error, Part
from experiments.accuracy.correction.verdict import doubts
from experiments.accuracy.published import TABLES, profile_from_tables, rebuild_profiles
from experiments.accuracy.sources import read_measurements
from experiments.backends.engine import require_engine
from experiments.config import Setup
from experiments.config.commands import CalibrateSettings
from experiments.reports import terminal, wording
from research.errors import InputError
from simulator.cost.profile import Profile

MOST_NAMED = 6  # runs in a line; the profile names them all


def calibrate(setup: Setup) -> None:
    options = setup.settings.calibrate
    assert options, "conf/calibrate.yaml has the section"
    out = setup.invocation.folder
    if options.published:
        with terminal.progress("Profiles", len(TABLES)) as advance:
            for shipped in rebuild_profiles(Path(options.published)):
                _save(shipped, out / f"{shipped.name}.json")
                advance(1)
        return

    profile = None
    if options.tables:
        profile = profile_from_tables(Path(options.tables))
    if options.runs:
        profile = _corrected(profile, setup, options)
    if profile is None:
        profile = _measure_engine(setup, options.seconds)
    _save(profile, out / "profile.json")


def _corrected(profile: Profile | None, setup: Setup, options: CalibrateSettings) -> Profile:
    """Fits a profile's constants to measured runs. Without one, it takes the runs' own."""
    runs = read_measurements(options.runs, setup)
    try:
        with terminal.progress("Fitting", None):
            attempt = attempt_correction(runs, options.fit, profile, options.max_factor)
    finally:  # what was odd about a run may be why it is refused
        for run in runs:
            for notice in run.setup.notices:
                terminal.notice(notice)
    _show_attempt(attempt, options.fit)
    corrected = corrected_profile(attempt)
    for doubt in doubts(attempt):
        setup.notice(doubt)
    return corrected


def _show_attempt(attempt: Attempt, names: list[str]) -> None:
    terminal.say(f"Fitted to: {_listed(attempt.split.fitted)}")
    terminal.say(f"Left out: {_listed(attempt.split.left_out)}")
    moved = changed(attempt.start.overheads, attempt.fitted)
    rows = []
    for name in names:
        fitted = f"{getattr(attempt.fitted, name):.4g}" if name in moved else "the same"
        rows.append([name, f"{getattr(attempt.start.overheads, name):.4g}", fitted])
    terminal.table(["Constant", "Before", "Fitted"], rows)

    rows = []
    for metric, before in attempt.error_before.items():
        after = attempt.error_fitted.get(metric, Error(nan, nan))
        for label, old, new in zip(("mean", "of the median request"), before, after, strict=True):
            name = f"{wording.LATENCIES[metric]} {label}"
            rows.append([name, wording.percent(old), wording.percent(new)])
    terminal.table(["Error on what was left out", "Before", "Fitted"], rows)
    if not moved:
        terminal.say("The runs give no reason to change a constant.")
    elif not attempt.is_better:
        terminal.say("The fit is no better on what was left out, so the constants stay as before.")


def _listed(parts: list[Part]) -> str:
    if len(parts) > MOST_NAMED:
        return f"{len(parts)} runs"
    return "; ".join(part.description for part in parts)


def _measure_engine(setup: Setup, seconds: float) -> Profile:
    settings = setup.settings
    if settings.backend != "engine":
        raise InputError("with backend=simulator, set calibrate.tables or calibrate.runs")
    require_engine()
    from engines.executor.deployment import Deployment
    from experiments.accuracy.engine_profile import profile_engine

    deployment = Deployment(setup.checkpoint, settings.engine, settings.serving, swaps=True)
    with closing(deployment), terminal.progress("Seconds timed", round(seconds)) as advance:
        return profile_engine(deployment, setup.labels.model, seconds, advance)


def _save(profile: Profile, path: Path) -> None:
    with folder.atomic(path) as partial:
        profile.save(partial)
    constants = [f"{name} {value:.3g}" for name, value in asdict(profile.overheads).items()]
    errors = [[name, wording.percent(error)] for name, error in profile.held_out_error.items()]
    terminal.say(f"{profile.name}: {profile.source}")
    terminal.say(f"Constants: {', '.join(constants)}")
    if not profile.correction:  # which has shown its own
        terminal.table(["Held-out error", ""], errors)
    terminal.say(f"Use it with hardware.profile={path}")


if __name__ == "__main__":
    cli.main(calibrate, "calibrate")
