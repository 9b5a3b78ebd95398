"""`simulate()` and `load()`: a run from Python, with nothing printed or written unasked."""

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from experiments import folder
from experiments.backends import open_backend
from experiments.backends.interrupted import Stalled
from experiments.config import Setup
from experiments.config.instances import lent
from experiments.config.keywords import setup_from_keywords
from experiments.folder.contents import Tables, joined, timeline_of, to_arrow
from experiments.reports import wording
from experiments.reports.notebook import summary_html
from experiments.reports.theme import themed
from research.errors import InputError, PolicyError
from research.loading import dotted_name
from research.policy import Policy

if TYPE_CHECKING:
    import pyarrow
    from matplotlib.figure import Figure


class Result:
    """A finished run. `summary` is its `summary.json`."""

    def __init__(self, summary: dict[str, Any], tables: Tables, files: dict[str, bytes]) -> None:
        """`files` are the contents of its folder's other files, by name."""
        self.summary = summary
        self._tables = tables
        self._files = files

    @cached_property
    def requests(self) -> "pyarrow.Table":
        """A row for each request, with the columns of `requests.csv`."""
        return to_arrow(self._tables.requests)

    @cached_property
    def steps(self) -> "pyarrow.Table":
        """A row for each step, with the columns of `steps.parquet`."""
        return to_arrow(joined(map(dict, self._tables.steps())))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a run's folder. An earlier run's files in it move to `previous/`."""
        out = Path(path).expanduser()
        with folder.claim(out):
            folder.set_aside_results(out)
            folder.set_aside_journal(out)
            folder.write_files(out, self.summary, self._tables, self._files)

    @themed()
    def seat_chart(self) -> "Figure":
        """Draws what each request was doing, for at most 40 around the one with the worst TTFT."""
        from experiments.reports.run_figures import seat_chart

        requests = self._tables.requests
        everyone = np.arange(len(requests["id"]))
        return seat_chart(
            lambda rows: timeline_of(self._tables, rows), self.summary, requests, everyone
        )

    def __repr__(self) -> str:
        outcomes = wording.outcomes(self.summary["requests"])
        return f"<Result of {wording.title(self.summary)}: {outcomes}>"

    def _repr_html_(self) -> str:
        return summary_html(self.summary)


def simulate(
    policy: Policy | type[Policy] | str | dict[str, Any] | None = None, /, **keys: Any
) -> Result:
    """Runs what `python -m experiments.run` would, and returns the result.

    `policy` is an instance or a preset's name. Each keyword is a config key or section: a string
    picks a preset, and a dict sets keys, on top of its `preset` if it has one.

    An instance has its own settings and no preset's. With one replica it is itself what runs, and
    with several each gets a copy.

    Raises an `InputError` for a wrong setting or file, and a `PolicyError` for a hook that fails.
    """
    setup = setup_from_keywords(policy, keys)
    try:
        if setup.settings.backend != "simulator" and _is_in_event_loop():
            with ThreadPoolExecutor(1) as pool:  # since the backend runs a loop of its own
                return _result(pool.submit(_run, setup).result())
        return _result(_run(setup))
    except Stalled as stalled:
        error = PolicyError(f"{stalled}. This error's `result` has the timeline so far")
        vars(error)["result"] = _result(stalled.run)
        raise error from None


def load(path: str | os.PathLike[str]) -> Result:
    """Reads all of a run's folder, or raises an `InputError` that names what is wrong with it."""
    source = Path(path).expanduser()
    if not (source / "summary.json").exists():
        raise InputError(_why_no_run(source))
    run = folder.RunFolder(source)
    run.check_summary()
    return Result(run.summary, folder.StoredTables(run), run.other_files())


def _run(setup: Setup) -> folder.Run:
    workload = setup.workload()
    instances = [setup.settings.policy.instance, setup.settings.router.instance]
    with lent(instances), open_backend(setup) as backend:
        return backend.run(workload)


def _result(run: folder.Run) -> Result:
    versioned = {"format_version": folder.FORMAT_VERSION, **run.summary}
    summary = json.loads(json.dumps(versioned, default=dotted_name, skipkeys=True))
    return Result(summary, run.results, run.other_files())


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _why_no_run(source: Path) -> str:
    text = f"there is no finished run in {source}"
    if (source / folder.JOURNAL).exists():
        return f"{text}; `python -m experiments.report` makes one from its server's journal"
    if (source / "error.json").exists():
        return f"{text}: it failed with: {folder.read_json(source / 'error.json').get('error')}"
    if (source / "multirun.yaml").exists() or (source / "results.csv").exists():
        return f"{text}: it is a sweep, and each of its jobs has a folder in it to load"
    return text
