"""`python -m experiments.report DIR`: writes the report of a run or a sweep again."""

import argparse
import sys
from pathlib import Path

from omegaconf import OmegaConf

from experiments.folder import RunFolder, recover_served
from experiments.reports import terminal
from experiments.reports.run import write_report
from experiments.reports.series import time_series
from experiments.reports.sweep import report_sweep
from research.errors import HeadwayError, InputError
from research.settings import refuse_unknown


def report(path: Path, overrides: list[str]) -> None:
    """Reports on the run or the sweep in `path`. The overrides may set only `sweep` keys."""
    options = {str(key): value for key, value in OmegaConf.from_dotlist(overrides).items()}
    refuse_unknown(options, ["sweep"], "")
    recover_served(path)
    if (path / "summary.json").exists():
        run = RunFolder(path)
        requests = run.requests()
        write_report(run, requests, time_series(run, requests))
        terminal.show_run(run.summary)
        terminal.say(f"The report is {path / 'report.html'}")
    elif any(path.rglob("summary.json")):
        report_sweep(path, html=True, sweep=dict(options.get("sweep") or {}))
    else:
        raise InputError(f"there is no finished run in {path}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.report", description=__doc__)
    parser.add_argument("folder", type=Path, help="of a run or a sweep")
    parser.add_argument("overrides", nargs="*", help="sweep.baseline=NAME, sweep.warmup_s=S")
    arguments = parser.parse_args()
    try:
        report(arguments.folder, arguments.overrides)
    except (HeadwayError, OSError) as error:
        terminal.error(str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
