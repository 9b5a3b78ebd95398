"""A setting or a column that has no effect is named, and one that has an effect is not."""

import json

import pytest

from experiments.accuracy.sources import read_measurements
from experiments.config.compose import compose_setup
from research import InputError
from simulator.cost.profile import SHIPPED
from tests.experiments.support import QUIET, command, read, simulate
from tests.released.support import STORED

REMOTE = "backend=remote backend.url=http://127.0.0.1:1"
FOLDER = STORED / "simulated"


def named(setup):
    """The keys that its notices call ignored."""
    lists = [notice.partition(" do")[0] for notice in setup.notices if "ignored" in notice]
    return {key for keys in lists for key in keys.split(", ")}


@pytest.mark.parametrize(
    "name, used, ignored",
    [
        ("run", "workload.concurrency=4", "workload.rate=3 workload.arrivals=gamma"),
        ("run", "workload.arrivals=all_at_once", "workload.end_rate=3 workload.burstiness=3"),
        ("run", "workload.rate=null slo.e2e_s=9", "workload.think_s=1 workload.long_scale=3"),
        ("run", "workload=multi_turn workload.think_s=1", "search.max_requests=9 slo.itl_p99_s=1"),
        ("run", "model.path=x model.max_context_tokens=9", "model.config.hidden_size=8"),
        ("run", "speculation.draft_tokens=2", "speculation.draft_model=x sampling.temperature=1"),
        ("run", "policy=static", "policy.token_budget=9 speculation.draft_tokens=2"),
        ("run", "policy=sjf", "policy.predictor_noise=1 cluster.router=prefix"),
        ("run", "cluster.replicas=2 cluster.router=prefix", "cluster.link_gb_per_s=1"),
        ("run", "hardware.tensor_parallel=2", "hardware.link_gb_per_s=1"),
        ("run", "hardware=rtx4090 hardware.tensor_parallel=2 hardware.link_gb_per_s=1", ""),
        ("run", "+tiers.a.ttft_s=1 slo.tpot_s=1", "slo.ttft_s=2"),
        ("run", f"hardware.profile={STORED}/engine_profile.json", "hardware.memory_gb=9"),
        ("run", f"{REMOTE} sampling.temperature=1", "kv.blocks=9 policy=fcfs cluster.replicas=2"),
        ("run", "backend=engine kv.blocks=9", "hardware=h100 speculation.acceptance_rate=1"),
        ("run", "backend=engine", "frontend.request_s=1"),
        ("run", REMOTE, "frontend.token_s=0"),
        ("capacity", "slo.attainment=0.5 slo.ttft_percentile=99", "slo.e2e_percentile=99"),
        ("plan", "cluster.link_gb_per_s=1 search.max_requests=9", "perfetto=true"),
        ("dashboard", "wandb.entity=me wandb.project=p", "wandb.group=g policy=sjf kv.blocks=9"),
        ("serve", "policy=fcfs", "workload.rate=3 sampling.temperature=1"),
        ("validate", f"validate.runs={FOLDER} hardware=a100", "workload.rate=3 kv.blocks=9"),
        ("calibrate", f"calibrate.runs={FOLDER} hardware=a100", "calibrate.seconds=3"),
        ("calibrate", "calibrate.seconds=3", "workload.requests=3 calibrate.fit=[step_s]"),
    ],
)
def test_just_the_ignored_keys_are_named(name, used, ignored):
    setup = compose_setup(f"{used} {ignored}".split(), command=name)
    assert named(setup) == {override.partition("=")[0] for override in ignored.split()}


def test_a_setup_that_a_command_derives_keeps_the_notices_and_adds_none():
    setup = compose_setup(["cluster.replicas=2", "cluster.router=prefix", "workload.think_s=1"])
    derived = setup.with_keys(cluster={"replicas": 1}).with_seed(1)
    assert named(derived) == {"workload.think_s"}


def test_a_sweep_of_an_experiment_names_only_what_the_user_added(tmp_path):
    one_job = ["policy.preemption=recompute", "workload.prompt_tokens=512", "workload.requests=9"]
    overrides = ["experiment=swap_or_recompute", *one_job, "workload.think_s=1", *QUIET]
    process = command("run", tmp_path, "-m", *overrides)
    notice = "workload.think_s does not apply with one turn, and is ignored"
    assert notice in process.stderr
    assert read(tmp_path / "out/0/summary.json")["run"]["notices"] == [notice]


def test_a_log_is_read_by_its_columns_and_the_command_names_what_it_ignores(tmp_path):
    (tmp_path / "log.csv").write_text("at,in,out,ttft_s,e2e_s,host\n0,10,5,1,2,a\n9,20,6,1,2,b\n")
    overrides = [
        f"validate.runs={tmp_path}/log.csv",
        "+workload.columns={arrival_s:at,prompt_tokens:in,output_tokens:out}",
        "+workload.time_unit=ms",
        "workload.rate=5",
    ]
    setup = compose_setup(overrides, command="validate")
    (log,) = read_measurements(setup.settings.validate.runs, setup)
    jobs = [(job.arrival_ns, job.prompt_tokens) for job in log.workload.jobs]
    assert jobs == [(0, 10), (9_000_000, 20)]

    process = command("validate", tmp_path, *overrides, *QUIET)
    assert process.stderr.count("workload.rate does not apply") == 1
    assert "unused, and ignored: host\n" in process.stdout


def test_a_traces_unused_columns_and_keys_are_named(tmp_path):
    rows = [
        {"prompt_tokens": 5, "output_tokens": 2, "tier": "premium"},
        {"prompt_tokens": 5, "output_tokens": 2, "region": 7},
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trace = ["workload=trace", f"workload.path={tmp_path}/t.jsonl"]
    speedup, columns = simulate(*trace, "workload.speedup=2").summary["run"]["notices"]
    assert speedup.startswith("workload.speedup does not apply")
    assert columns.endswith("ignored: tier, region")
    (columns,) = simulate(*trace, "tiers=three").summary["run"]["notices"]
    assert columns.endswith("ignored: region")


@pytest.mark.parametrize("speed", ["memory_gb_per_s=1000", "memory_gb_per_s=9000", "tflops=1"])
def test_a_speed_beside_a_profile_is_refused_and_without_one_takes_effect(speed):
    small = ["workload.requests=2", "workload.length_scale=0.1"]
    with pytest.raises(InputError, match=r"hardware\.profile=null"):
        simulate(*small, f"hardware.{speed}")
    stock = simulate(*small, "hardware.profile=null").summary
    changed = simulate(*small, "hardware.profile=null", f"hardware.{speed}").summary
    assert changed["e2e_s"] != stock["e2e_s"]


def test_a_datasheet_that_a_users_profile_outruns_is_refused_or_named():
    own = ["workload.requests=1", f"hardware.profile={SHIPPED}/h200.json"]
    with pytest.raises(InputError, match=r"hardware\.tflops is 1,"):
        simulate(*own, "hardware=h200", "hardware.tflops=1")
    (notice,) = simulate(*own, "hardware=h100").summary["run"]["notices"]
    assert "hardware.memory_gb_per_s is 3,350" in notice
    assert simulate(*own, "hardware=h200").summary["run"]["notices"] == []


def test_weights_that_do_not_fit_are_named_even_with_a_given_pool():
    run = simulate("model=llama3_70b", "hardware=rtx4090", "kv.blocks=1000", "workload.requests=1")
    assert any("does not fit" in notice for notice in run.summary["run"]["notices"])
