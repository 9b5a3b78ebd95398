"""Turns a server's journal into a run: as it shuts down, or later if it was killed.

Nothing but the folder is needed, and nothing that it names is imported or opened.
"""

import json
import os
from pathlib import Path
from typing import IO, Any

from experiments.folder.files import FORMAT_VERSION, JOURNAL, RESULT_FILES, TRAFFIC
from experiments.folder.lock import claim
from experiments.folder.traffic import write_traffic
from experiments.folder.writing import Run, set_aside_results, write_run
from research.errors import InputError
from research.models.reading import stored_model
from research.results.metrics import summarize
from research.results.tables import Results
from research.results.work import Peak
from research.workloads.client import Workload


def open_journal(folder: Path, description: dict[str, Any]) -> IO[bytes]:
    """Returns a new file for a `Journal`. Its first line has the summary's `run` and `config`."""
    header = json.dumps({"format_version": FORMAT_VERSION, **description}, default=str)
    file = (folder / JOURNAL).open("wb")
    file.write(f"{header}\n".encode())
    file.flush()
    return file


def write_served(folder: Path) -> dict[str, Any] | None:
    """Replaces the journal with a run, and returns its summary, or None if no request came."""
    run = _read(folder)
    if run:
        requests = run.results.requests
        job_of_id = {job.id: job for job in run.results.record.jobs}
        write_traffic(folder / TRAFFIC, [job_of_id[name] for name in requests["id"]], requests)
        write_run(folder, run)
        _sync_results(folder)
    (folder / JOURNAL).unlink()
    return run.summary if run else None


def recover_served(folder: Path) -> None:
    """Writes the run of a server that was killed. In any other folder it does nothing."""
    if (folder / JOURNAL).exists() and not (folder / "summary.json").exists():
        with claim(folder):  # which a server that is still running refuses
            set_aside_results(folder)  # such as the error that ended it
            try:
                summary = write_served(folder)
            except (ValueError, LookupError, TypeError, OverflowError) as error:
                raise InputError(f"{folder / JOURNAL} is damaged: {error!r}") from error
        if summary is None:
            raise InputError(f"the server of {folder} was killed before it had saved any request")


def _sync_results(folder: Path) -> None:
    """Waits until they are on the disk itself: a power cut must find them or the journal."""
    for name in RESULT_FILES:
        if (folder / name).exists():
            with (folder / name).open("ab") as file:
                os.fsync(file.fileno())


def _read(folder: Path) -> Run | None:
    from engines.runtime.journal import read_journal

    with (folder / JOURNAL).open("rb") as file:
        description = json.loads(file.readline())
        if description.pop("format_version") != FORMAT_VERSION:
            raise InputError(f"{folder / JOURNAL} is of another release's format")
        record, is_whole = read_journal(file)
    if not record.jobs:
        return None

    about = description["run"]
    about["workload"] = f"{len(record.jobs):,} requests over HTTP"
    # With traffic.jsonl as its workload, `validate` can replay the run.
    about["labels"]["workload"] = TRAFFIC
    description["config"]["workload"]["path"] = str((folder / TRAFFIC).resolve())

    jobs = sorted(record.jobs, key=lambda job: job.arrival_ns)
    results = Results(record, Workload(jobs))
    shape = stored_model(about["model_shape"])
    metrics = summarize(results, shape, Peak(**about["peak"]), open_loop=True)
    run = Run.of(results, metrics | description)
    if not is_whole:
        run.mark_interrupted("the server was killed, and this is what it had saved")
    return run
