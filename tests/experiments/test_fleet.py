"""Clusters from the command line and the experiment presets."""

import math
from pathlib import Path

import numpy as np
import pytest
import yaml

import conf
from experiments.config.compose import compose_setup
from experiments.folder import RunFolder
from experiments.reports import wording
from experiments.reports.series import time_series
from research import InputError
from tests.experiments.support import QUIET, command, simulate

EXPERIMENTS = Path(conf.__file__).parent / "experiment"


def test_a_users_router_and_a_prefill_pool_with_its_own_settings(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from research import Router\n"
        "class BySize(Router):\n"
        "    cut = 0\n"
        "    def route(self, request, replicas, now):\n"
        "        return replicas[request.prompt_tokens > self.cut]\n"
    )
    settings = (
        "cluster.replicas=2 cluster.prefill_replicas=1 cluster.prefill_policy.token_budget=4096 "
        "cluster.router._target_=mine.BySize +cluster.router.cut=1000 workload.requests=60"
    )
    command("run", tmp_path, *settings.split(), "wandb.mode=disabled")
    run = RunFolder(tmp_path / "out")
    table = run.requests()
    steps = run.all_steps()
    summary = run.summary
    handed = table["output_tokens"] > 1
    decode_replica = np.where(table["prompt_tokens"] > 1000, 2, 1)
    assert (table["replica"][handed] == decode_replica[handed]).all()
    assert 512 < steps["prefill_tokens"].max() <= 4096
    assert set(steps["replica"][steps["prefill_tokens"] > 0]) == {0}
    transfers = run.timeline()["activity"] == "transfer"
    assert summary["kv_transfers"] == handed.sum() == transfers.sum()
    # 32 layers of 8 heads of 128, keys and values, in 2 bytes, at 50 GB/s
    first = math.ceil(table["prompt_tokens"][0] / 16) * 16
    assert table["transfer_s"][0] == pytest.approx(first * 32 * 8 * 128 * 2 * 2 / 50e9 + 1e-4)
    series = time_series(run, table)
    means = {name: series[name].mean() for name in summary["utilization"]}
    assert means == pytest.approx(summary["utilization"])
    busy = sum(each["busy"] for each in summary["replicas"].values()) / 3
    assert busy == pytest.approx(series["busy"].mean())


def test_one_replica_is_the_same_under_any_router():
    alone = simulate("workload.requests=80")
    routed = simulate("workload.requests=80", "cluster.replicas=1", "cluster.router=prefix")
    assert alone.results.requests["e2e_s"].tolist() == routed.results.requests["e2e_s"].tolist()


def test_an_idle_replica_is_not_shown_as_missing_its_slos():
    summary = simulate("workload.requests=1", "cluster.replicas=2").summary
    header, rows = wording.group_table(summary, "replicas", most=2)
    assert [row[header.index("SLO met")] for row in rows] == ["100.0%", "-"]


def test_prefix_routing_beats_round_robin_on_hit_rate():
    settings = "workload=multi_turn", "workload.requests=400", "cluster.replicas=4"
    turns = simulate(*settings, "cluster.router=round_robin").summary
    sticky = simulate(*settings, "cluster.router=prefix").summary
    assert sticky["cache_hit_rate"] > turns["cache_hit_rate"] + 0.1


@pytest.mark.parametrize(
    "override, message",
    [
        ("cluster.router=random", "must be one of round_robin"),
        ("cluster.replicas=0", "cluster.replicas must be"),
        ("+cluster.router.slack=1", "cluster.router.slack is not a setting"),
        ("cluster.prefill_policy.token_budget=0", "cluster.prefill_policy.token_budget must be"),
        ("+cluster.prefill_policy.typo=1", "^cluster.prefill_policy.typo is not a setting"),
        ("cluster.router=research.Policy", "not a subclass of research.Router"),
    ],
)
def test_a_bad_cluster_setting_is_named(override, message):
    with pytest.raises(InputError, match=message):
        simulate("cluster.prefill_replicas=1", "workload.requests=1", override)


@pytest.mark.parametrize("name", sorted(path.stem for path in EXPERIMENTS.glob("[a-z]*.yaml")))
def test_an_experiments_findings_name_runs_and_metrics_that_it_has(name):
    preset = yaml.safe_load((EXPERIMENTS / f"{name}.yaml").read_text())
    swept = {key: text.split(",") for key, text in preset["hydra"]["sweeper"]["params"].items()}
    last_point = [f"{key}={values[-1]}" for key, values in swept.items()]
    claim = compose_setup([f"experiment={name}", *last_point]).settings.claim
    for finding in claim.findings:
        for key, value in (finding.of | finding.over).items():
            assert str(value) in swept[key]

    summary = simulate("workload=multi_turn", "workload.requests=20", "tiers=three").summary
    summary |= {"capacity": {"rate_per_s": 1}, "ratio": 1}
    for metric in (*claim.panels, *(each.metric for each in claim.findings)):
        value = summary
        for key in metric.split("."):
            value = value[key]
        assert isinstance(value, int | float)


def test_an_experiment_prints_its_number_beside_the_published_one(tmp_path):
    """The longest of 32 lengths on 100 to 4,000 averages 100 + 3,900 x 32/33: 47.2% is padding."""
    one = "experiment=padding", "workload.prompt_sigma=0", "policy.max_batch_size=16,32"
    process = command("run", tmp_path, "-m", *one, *QUIET)
    (line,) = [line for line in process.stdout.splitlines() if "about 47%" in line]
    assert float(line.split()[-1].rstrip("%")) == pytest.approx(47.2, abs=1.5)
