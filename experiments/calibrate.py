"""`python -m experiments.calibrate`: makes a profile from the engine, from operator tables, or from measured runs."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from experiments import cli, folder, terminal, wording
from experiments.accuracy.measurements import read_measurements
from experiments.accuracy.published import TABLES, rebuild_profiles
from experiments.accuracy.scores import fit_overheads
from experiments.backends.engine import engine_settings, require_engine
from experiments.config import Setup
from research.errors import InputError
from research.settings import Positive, build
from simulator.cost.profile import Profile
from simulator.fitting.operators import fit_operators
from simulator.fitting.tables import read_timings


@dataclass(frozen=True, kw_only=True)
class CalibrateSettings:
    tables: str | None
    runs: list[str] | str
    published: str | None
    fit: list[str]
    seconds: Positive


def calibrate(setup: Setup) -> None:
    settings, out = (
        build(CalibrateSettings, setup.config["calibrate"], "calibrate"),
        setup.invocation.folder,
    )
    if settings.published:
        with terminal.progress("Profiles", len(TABLES)) as advance:
            for each in rebuild_profiles(Path(settings.published)):
                _save(each, out / f"{each.name}.json")
                advance(1)
        return

    profile = None
    if settings.tables:
        profile = fit_operators(
            Path(settings.tables).resolve().name, read_timings(Path(settings.tables))
        )
    if settings.runs:
        if not (runs := read_measurements(settings.runs, setup)):
            raise InputError("calibrate.runs has no run that fits in this hardware's memory")
        with terminal.progress("Fitting", None):
            profile = fit_overheads(profile or runs[0].profile(), runs, settings.fit)
        # Its errors on whole runs were those of the constants it had before.
        errors = {
            name: error
            for name, error in profile.held_out_error.items()
            if not name.startswith("mean_")
        }
        source = f"{profile.source}; corrected to {len(runs)} runs"
        profile = replace(
            profile, name=f"{profile.name}, corrected", source=source, held_out_error=errors
        )
    _save(profile or _measure_engine(setup, settings.seconds), out / "profile.json")


def _measure_engine(setup: Setup, seconds: float) -> Profile:
    if not setup.on_engine:
        raise InputError("with backend=simulator, set calibrate.tables or calibrate.runs")
    require_engine()
    from engines.executor.deployment import Deployment
    from experiments.accuracy.engine_profile import profile_engine

    deployment = Deployment(setup.checkpoint, engine_settings(setup), setup.serving, swaps=True)
    with closing(deployment), terminal.progress("Seconds timed", round(seconds)) as advance:
        return profile_engine(deployment, setup.labels["model"], seconds, advance)


def _save(profile: Profile, path: Path) -> None:
    with folder.atomic(path) as partial:
        profile.save(partial)
    terminal.say(f"{profile.name}: {profile.source}")
    terminal.say(
        "Constants: "
        + ", ".join(f"{name} {value:.3g}" for name, value in vars(profile.overheads).items())
    )
    terminal.table(
        ["Held-out error", ""],
        [[name, wording.percent(error)] for name, error in profile.held_out_error.items()],
    )
    terminal.say(f"Use it with hardware.profile={path}")


if __name__ == "__main__":
    cli.main(calibrate, "calibrate")
