"""Sweeps, reports and W&B."""

import base64
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml
from scipy import stats

from experiments.config import SweepSettings
from experiments.dashboard import build_workspace
from experiments.folder import RunFolder, as_text, from_text
from experiments.reports.comparison import Comparison, flatten
from experiments.reports.series import time_series
from tests.experiments.support import QUIET, command, read


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def logged(folder):
    """An offline W&B run, read back from its log: its config, and every key it logged or summarised."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    content, at, piece, config, keys, run = path.read_bytes(), 7, b"", {}, {}, None
    while at + 7 <= len(
        content
    ):  # LevelDB's log format: blocks of 32 KiB, and a header of 7 bytes to each fragment
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        piece, at = piece + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, piece = Record.FromString(piece), b""
            run = record.run if record.HasField("run") else run
            config |= {item.key: json.loads(item.value_json) for item in record.run.config.update}
            for item in (*record.history.item, *record.summary.update):
                keys.setdefault(item.key or item.nested_key[0], []).append(
                    json.loads(item.value_json)
                )
    return run, flatten(config), keys


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    process = command(
        "run",
        folder,
        "-m",
        "policy=fcfs,chunked_prefill",
        "workload.rate=4,-1,40",
        "seed=0,1",
        "workload.requests=150",
        "report=false",
        ok=False,
    )
    return folder / "out", process


def test_a_failed_job_is_recorded_and_the_others_finish(sweep):
    out, process = sweep
    rows = read(out / "results.csv")
    assert [bool(row["error"]) for row in rows] == [False, False, True, True, False, False] * 2
    assert [(out / row["run"] / "summary.json").exists() for row in rows] == [
        not row["error"] for row in rows
    ]
    assert float(rows[0]["ttft_s.mean"]) == read(out / "0/summary.json")["ttft_s"]["mean"]
    assert "4 of 12 jobs failed" in process.stderr and "TTFT p99" in process.stdout


def test_intervals_are_students_and_paired(sweep):
    comparison = Comparison(sweep[0], SweepSettings())
    base, ours = (
        np.array([read(sweep[0] / f"{job}/summary.json")["e2e_s"]["mean"] for job in jobs])
        for jobs in ((0, 1), (6, 7))
    )
    estimate = comparison.against_baseline(("chunked_prefill", "4"), "e2e_s.mean")
    assert (comparison.axis, comparison.baseline) == ("workload.rate", "fcfs")
    assert (
        estimate.mean - estimate.half_width,
        estimate.mean + estimate.half_width,
    ) == pytest.approx(tuple(stats.ttest_1samp(ours / base - 1, 0).confidence_interval()))


def test_the_report_can_be_written_again_without_the_warm_up(sweep):
    out = sweep[0]
    command("report", out.parent, "out", "sweep.warmup_s=2", "sweep.baseline=chunked_prefill")
    page, table = Page(out / "report.html"), RunFolder(out / "0").requests()
    assert "Against chunked_prefill" in page.text and "job 2 failed: workload.rate" in page.text
    assert (out / "figures/latency.pdf").read_bytes().startswith(b"%PDF")
    assert float(read(out / "results.csv")[0]["e2e_s.mean"]) == pytest.approx(
        table["e2e_s"][table["arrival_s"] >= 2].mean()
    )


def test_series_add_up_to_the_summary(sweep):
    run = RunFolder(sweep[0] / "4")
    series, summary = time_series(run, run.requests()), run.summary
    total = {name: values.mean() * summary["duration_s"] for name, values in series.items()}
    assert total["prefill_tokens_per_s"] + total["decode_tokens_per_s"] == pytest.approx(
        summary["tokens"]["computed"]
    )
    assert total["running"] + total["waiting"] == pytest.approx(150 * summary["e2e_s"]["mean"])
    assert {name: series[name].mean() for name in summary["utilization"]} == pytest.approx(
        summary["utilization"]
    )


def test_wandb_gets_the_config_summary_and_series_and_the_dashboard_plots_only_those(sweep):
    run, config, keys = logged(sweep[0] / "0")
    assert run.display_name.startswith("fcfs workload.rate=4 seed=0") and run.run_group.endswith(
        "/out"
    )
    assert keys["ttft_s/mean"] == [read(sweep[0] / "0/summary.json")["ttft_s"]["mean"]]
    assert (
        len(keys["series/running"]) == len(set(keys["time_s"])) == 120
        and "histogram/ttft_s" in keys
    )
    assert "comparison" in logged(sweep[0])[2]

    workspace = build_workspace("entity", "project")
    assert [key.name for key in workspace.runset_settings.groupby] == ["labels.policy"] and config[
        "labels.policy"
    ] == "fcfs"
    for panel in (panel for section in workspace.sections[:-1] for panel in section.panels):
        fields = [getattr(panel, name, None) for name in ("x", "y", "metrics")]
        used = [
            key
            for field in fields
            if field
            for key in (field if isinstance(field, list) else [field])
        ]
        assert used
        for key in used:
            assert getattr(key, "name", key) in (config if type(key).__name__ == "Config" else keys)


def test_a_wandb_failure_loses_nothing(tmp_path):
    process = command(
        "run", tmp_path, "workload.requests=5", "report=false", "wandb.project=not/allowed"
    )
    assert "W&B logging failed" in process.stderr
    assert read(tmp_path / "out/summary.json")["requests"]["finished"] == 5


def test_users_text_stays_text_and_the_report_needs_no_network(tmp_path):
    names = ["<script>alert(1)</script>", "=1+1", "$\\frac{$", "[/red]\x1b[2J"]
    rows = [
        json.dumps({"id": name, "tenant": name, "prompt_tokens": 5, "output_tokens": 2})
        for name in names
    ]
    (tmp_path / "w.jsonl").write_text(
        "\n".join(rows[:3]) + "\n" + rows[3].replace('"id": "[/red]\\u001b[2J", ', "")
    )
    process = command("run", tmp_path, "workload=trace", "workload.path=w.jsonl")
    page = Page(tmp_path / "out/report.html")
    assert "script" not in page.tags and names[0] in page.text
    assert len(page.links) == 5 and all(link.startswith("data:") for link in page.links)
    assert not any(
        re.search(rb"<script|href=\"http", base64.b64decode(link.partition(",")[2]))
        for link in page.links
    )
    assert read(tmp_path / "out/requests.csv")[1]["id"] == "'=1+1"
    assert RunFolder(tmp_path / "out").requests()["tenant"].tolist() == names
    assert "\x1b" not in process.stdout and "[/red]" in process.stdout
    assert {"report", "request_table"} <= set(
        logged(tmp_path / "out")[2]
    )  # the dashboard's last two panels


@pytest.mark.parametrize("cell", ["=a", "'=a", "-5", "+x", "'", " @a", "plain"])
def test_the_spreadsheet_guard_can_be_undone(cell):
    assert from_text(as_text(cell)) == cell


def test_launchers_give_the_same_results(tmp_path):
    """`submitit_local` runs jobs as `submitit_slurm` does, in processes of their own, without a cluster."""
    results = []
    for launcher in ("basic", "joblib", "submitit_local"):
        command(
            "run",
            tmp_path,
            "-m",
            "policy=fcfs,sjf",
            "workload.requests=40",
            *QUIET,
            f"hydra/launcher={launcher}",
        )
        results.append(read(tmp_path / "out/results.csv"))
        shutil.rmtree(tmp_path / "out")
    assert results[0] == results[1] == results[2] and len(results[0]) == 2


def test_optuna_maximises_goodput(tmp_path):
    search = "hydra/sweeper=optuna", "hydra.sweeper.direction=maximize", "hydra.sweeper.n_trials=5"
    command(
        "run",
        tmp_path,
        "-m",
        *search,
        "policy.token_budget=range(16,2048)",
        "workload.requests=40",
        *QUIET,
    )
    best = yaml.safe_load((tmp_path / "out/optimization_results.yaml").read_text())["best_value"]
    assert best == max(float(row["goodput_per_s"]) for row in read(tmp_path / "out/results.csv"))


def test_ctrl_c_keeps_finished_runs_and_the_report_shows_the_one_that_was_stopped(tmp_path):
    arguments = [
        "-m",
        "experiments.run",
        "-m",
        "workload.requests=20,500000",
        "hydra.sweep.dir=out",
        *QUIET,
    ]
    restore = partial(
        signal.signal, signal.SIGINT, signal.SIG_DFL
    )  # a shell's background jobs ignore it
    with subprocess.Popen(
        [sys.executable, *arguments], cwd=tmp_path, preexec_fn=restore
    ) as process:
        while (
            not (tmp_path / "out/1/.hydra/overrides.yaml").exists()
            or not (tmp_path / "out/1/.hydra/overrides.yaml").read_text()
        ):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    command("report", tmp_path, "out")
    assert [row["error"] for row in read(tmp_path / "out/results.csv")] == [
        "",
        "it was stopped before it ended",
    ]
