"""Shows a run in the terminal, and starts its other views, each imported only if it is wanted."""

import gc

from experiments.config import Setup
from experiments.config.plugins import is_built_in
from experiments.config.validation import IN_EVERY_PRESET
from experiments.folder import RunFolder
from experiments.reports import coverage, terminal, wording
from experiments.reports.series import time_series
from experiments.reports.wording import Summary
from research.errors import InputError
from research.policy import Policy


def show_users_policy(setup: Setup) -> None:
    """Prints the settings in force for a user's class, since they come from three places."""
    cls = setup.settings.policy.cls
    if is_built_in(cls):
        return
    policy = setup.settings.policy.example
    common = {key: getattr(policy, key) for key in IN_EVERY_PRESET}
    values = common | setup.settings.policy.values
    values.setdefault("plan_ahead", policy.plan_ahead)
    for base in cls.__mro__:
        if base in Policy.__mro__:
            continue
        for name, default in vars(base).items():
            if not name.startswith("_") and isinstance(default, int | float | str | None):
                values.setdefault(name, getattr(policy, name))
    terminal.say(f"{cls.__name__}: " + " ".join(f"{key}={value}" for key, value in values.items()))


def conclude(setup: Setup, summary: Summary) -> None:
    """Shows a run that has been written: in full, or in one line if it is part of a sweep."""
    invocation = setup.invocation
    if invocation.sweep:
        outcomes = wording.outcomes(summary["requests"])
        terminal.say(f"{invocation.folder.name}: {' '.join(invocation.overrides)}: {outcomes}")
        for notice in setup.notices:
            terminal.notice(notice)
        publish(setup)
    else:
        show_with_warnings(as_shown(setup, summary))
        publish(setup)
        terminal.say(f"Results are in {invocation.folder}")


def as_shown(setup: Setup, summary: Summary) -> Summary:
    """Returns the summary of a run that has been written, over the user's window if there is one.

    If that cannot be done, it is the whole run's, with a notice that says why.
    """
    window = coverage.chosen_window(setup.settings.sweep)
    if window is None:
        return summary
    try:
        return coverage.narrowed(RunFolder(setup.invocation.folder), window)
    except InputError as error:
        return coverage.with_notice(summary, f"{error}, so the whole run is shown")


def show_with_warnings(summary: Summary) -> None:
    terminal.show_run(summary)
    for warning in wording.warnings(summary):
        terminal.notice(warning)


def publish(setup: Setup) -> None:
    """Makes the views that the settings ask for, from the files in the job's folder."""
    settings = setup.settings
    tracked = settings.wandb.mode != "disabled"
    if not (settings.report or settings.perfetto or tracked):
        return
    gc.collect()  # frees the run's record, whose actors refer to each other
    run = RunFolder(setup.invocation.folder)
    requests = run.requests()
    series = time_series(run, requests)
    if settings.report:
        from experiments.reports.run_page import write_report

        write_report(run, as_shown(setup, run.summary), requests, series, run.path)
    if settings.perfetto:
        from experiments.reports.perfetto import write_perfetto

        write_perfetto(run, requests)
    if tracked:
        from experiments.reports.tracking import log_run

        log_run(setup, run, requests, series)
