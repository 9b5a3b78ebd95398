"""Which part of a run a report's figures cover."""

import math
from enum import IntEnum

import numpy as np

from experiments.config import SweepSettings
from experiments.folder import RunFolder
from experiments.reports.wording import Summary
from research.results.history import Table
from research.results.window import WHOLE_RUN, Window

ROUNDING_S = 1e-6  # a window's end that is off by less was not cut


class Coverage(IntEnum):
    """From the worst to the best. Runs are compared over the best that all of them have."""

    WHOLE = 0  # or the user's window, which then stands for the whole run
    UNDER_LOAD = 1  # as WHOLE, but its rates leave out warm-up and drain
    STEADY = 2


def chosen_window(options: SweepSettings) -> Window | None:
    """Returns the window that the user asked for, if any."""
    if options.window_s is not None:
        return Window(*options.window_s)
    if options.warmup_s:
        return Window(options.warmup_s)
    return None


def describe(window: Window) -> str:
    if math.isinf(window.end_s):
        return f"from {window.start_s:g} s to the end"
    return f"from {window.start_s:g} s to {window.end_s:g} s"


def narrowed(run: RunFolder, window: Window | None) -> Summary:
    """Returns the run's summary, with the window's metrics in place of the whole run's.

    Raises an `InputError` if no request arrived in the window.
    """
    if window is None:
        return run.summary
    summary = run.summary | run.summarize(window)
    if is_cut_short(window, summary["window_s"]):
        return with_notice(summary, "the window is cut short by the end of the run")
    return summary


def is_cut_short(window: Window, covered_s: list[float]) -> bool:
    """Whether a run ended before the end that the user gave. `covered_s` is its `window_s`."""
    _, end_s = covered_s
    return math.isfinite(window.end_s) and end_s < window.end_s - ROUNDING_S


def with_notice(summary: Summary, text: str) -> Summary:
    """Returns a copy of the summary that has one more notice."""
    about = summary["run"]
    return summary | {"run": about | {"notices": [*about["notices"], text]}}


def window_of(summary: Summary) -> Window:
    """Returns the window that a `narrowed` summary covers, or that of a `steady` section."""
    return Window(*summary["window_s"]) if "window_s" in summary else WHOLE_RUN


def under_load(run: RunFolder, requests: Table) -> Summary | None:
    """Summarises a run that never settled, without its warm-up and its drain.

    The window is from when the system first held its average number of requests to when it last
    did. As many then leave in it as arrive. Returns None if it is slower than the whole run, as
    when a flood of arrivals fills it with prefills: leaving out idle time cannot lower a rate.
    """
    arrival_s = requests["arrival_s"]
    moments_s = np.concatenate([arrival_s, requests["ended_s"]])
    order = np.argsort(moments_s, kind="stable")
    moments_s = moments_s[order]
    held = np.cumsum(np.where(order < len(arrival_s), 1, -1))  # after each moment
    average = np.average(held[:-1], weights=np.diff(moments_s))
    loaded = np.flatnonzero(held >= max(math.floor(average), 1))
    summary = run.summarize(Window(float(moments_s[loaded[0]]), float(moments_s[loaded[-1] + 1])))
    if summary["output_tokens_per_s"] < run.summary["output_tokens_per_s"]:
        return None
    return summary
