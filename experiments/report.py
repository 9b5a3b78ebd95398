"""`python -m experiments.report DIR...`: reports on a run or a sweep, or compares several."""

import argparse
import sys
from datetime import datetime
from pathlib import Path

from omegaconf import OmegaConf

from experiments.config import SweepSettings
from experiments.folder import RunFolder, recover_served
from experiments.reports import terminal
from experiments.reports.comparison import Comparison
from experiments.reports.coverage import chosen_window, narrowed
from experiments.reports.run import show_with_warnings
from experiments.reports.run_page import write_report
from experiments.reports.series import time_series
from experiments.reports.sweep import publish_comparison
from research.errors import HeadwayError, InputError
from research.settings import build, refuse_unknown


def report(folders: list[Path], overrides: list[str], out: Path | None = None) -> None:
    """Reports on runs or sweeps. The overrides may set only `sweep` keys.

    Unless `out` says where, one folder's report goes into it, and that of several into a new one.
    """
    options = _parse(overrides)
    for folder in folders:
        recover_served(folder)
        if not any(folder.rglob("summary.json")) and not any(folder.rglob("capacity.json")):
            raise InputError(f"there is no finished run in {folder}")
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise InputError("a folder is named twice")
    if out and any((out / name).exists() for name in ("summary.json", "multirun.yaml")):
        raise InputError(f"--out would overwrite the report of the run or sweep in {out}")

    if len(folders) > 1:
        out = out or Path(f"outputs/{datetime.now():%Y-%m-%d/%H-%M-%S-%f}-comparison")
    out = out or folders[0]
    if len(folders) == 1 and (folders[0] / "summary.json").exists():
        _report_run(RunFolder(folders[0]), options, out)
        return
    comparison = Comparison(folders, options, sketch=True)
    publish_comparison(comparison, out, html=True)
    if not comparison.answered:
        raise InputError("no run could be read")


def _report_run(run: RunFolder, options: SweepSettings, out: Path) -> None:
    requests = run.requests()
    summary = narrowed(run, chosen_window(options))
    out.mkdir(parents=True, exist_ok=True)
    write_report(run, summary, requests, time_series(run, requests), out)
    show_with_warnings(summary)
    if options.baseline is not None or options.metrics:
        terminal.notice("sweep.baseline and sweep.metrics have no effect on a single run")
    terminal.say(f"The report is {out / 'report.html'}")


def _parse(overrides: list[str]) -> SweepSettings:
    try:
        config = OmegaConf.from_dotlist([override.lstrip("+") for override in overrides])
        sections = {str(key): value for key, value in config.items()}
        refuse_unknown(sections, ["sweep"], "")
        section = OmegaConf.to_object(config.sweep) if sections else {}
    except InputError:
        raise
    except Exception as error:  # YAML's and OmegaConf's
        raise InputError(f"cannot read {' '.join(overrides)}: write sweep.KEY=VALUE") from error
    return build(SweepSettings, section, "sweep")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.report", description=__doc__)
    parser.add_argument("folder", type=Path, help="of a run or a sweep")
    parser.add_argument(
        "more",
        nargs="*",
        help="other folders to compare it with; then sweep.baseline=NAME, sweep.window_s=[A,B], "
        "sweep.warmup_s=S, sweep.metrics=[NAME,...]",
    )
    parser.add_argument("--out", type=Path, help="the folder to write to")
    arguments = parser.parse_intermixed_args()
    overrides = [each for each in arguments.more if "=" in each and not Path(each).is_dir()]
    others = [Path(each) for each in arguments.more if each not in overrides]
    try:
        report([arguments.folder, *others], overrides, arguments.out)
    except (HeadwayError, OSError) as error:
        terminal.error(str(error))
        sys.exit(1)


if __name__ == "__main__":
    main()
