"""`python -m experiments.run`, as a user meets it."""

import re
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from pyarrow import parquet

import conf
from experiments.folder import RunFolder
from research import HeadwayError
from tests.experiments.support import QUIET, command, read, simulate
from tests.support import PREEMPTIONS, PRESETS

ROOT = Path(__file__).parents[2]


def test_the_run_folder_of_the_squeeze(tmp_path):
    (tmp_path / "squeeze.csv").write_text(
        "id,prompt_tokens,output_tokens\nA,4,8\nB,4,8\nhuge,99,1\n"
    )
    settings = (
        "policy=fcfs hardware=constant kv.block_size=4 kv.blocks=4 kv.prefix_cache=false "
        "workload=trace workload.path=squeeze.csv"
    )
    others = ["slo.tpot_s=0.012", "perfetto=true", "wandb.mode=disabled"]
    process = command("run", tmp_path, *settings.split(), *others)
    out = tmp_path / "out"
    summary = read(out / "summary.json")
    requests = read(out / "requests.csv")
    steps = parquet.read_table(out / "steps.parquet")
    assert summary["format_version"] == 1 and summary["config"]["kv"]["blocks"] == 4
    assert summary["requests"] == {
        "submitted": 3,
        "finished": 2,
        "rejected": 1,
        "timed_out": 0,
        "aborted": 0,
        "failed": 0,
    }
    assert summary["tokens"] == {
        "prompt": 8,
        "output": 16,
        "computed": 30,
        "cached": 0,
        "padding": 0,
        "host_cached": 0,
    }
    assert (summary["steps"], summary["preemptions"], summary["duration_s"]) == (11, 1, 0.11)
    assert summary["utilization"]["busy"] == 1
    assert summary["tpot_s"]["max"] == pytest.approx(0.1 / 7)
    assert (summary["slo_attainment"], summary["goodput_per_s"]) == pytest.approx((1 / 3, 1 / 0.11))
    assert ",".join(requests[0]).startswith(
        "id,status,reason,arrival_s,scheduled_s,first_token_s,finished_s,prompt_tokens,"
        "output_tokens,cached_tokens,preemptions"
    )
    assert [(row["id"], row["status"], row["finished_s"]) for row in requests] == [
        ("A", "finished", "0.08"),
        ("B", "finished", "0.11"),
        ("huge", "rejected", ""),
    ]
    assert steps["kv_blocks"].to_pylist() == [2, 4, 4, 4, 4, 3, 3, 3, 3, 3, 3]
    assert "1 rejected" in process.stdout and "it needs 25 KV blocks" in process.stderr
    events = read(out / "trace.json")["traceEvents"]
    spans = [event["name"] for event in events if event["tid"] == 2 and event["ph"] == "X"]
    assert spans == ["waiting", "prefill", "decode", "evicted", "recompute", "decode"]


def test_every_preset_composes_with_every_preemption_and_sees_the_same_arrivals():
    workloads = set()
    with_notices = set()
    for preset, mode in product(PRESETS, PREEMPTIONS):
        policy = [f"policy={preset}", f"policy.preemption={mode}"]
        run = simulate(*policy, "workload.requests=25", "kv.blocks=400")
        requests = run.results.requests
        workloads.add((*requests["arrival_s"], *requests["prompt_tokens"]))
        if any("does not apply" in text for text in run.summary["run"]["notices"]):
            with_notices.add(run.summary["run"]["labels"]["policy"])
    assert len(workloads) == 1
    assert with_notices == {"static", "dynamic", "orca", "trtllm"}


@pytest.mark.parametrize("group", ["workload", "model", "hardware", "tiers"])
def test_every_preset_of_the_other_groups_runs(group):
    for path in Path(conf.__file__).parent.glob(f"{group}/[a-z]*.yaml"):
        if path.stem in ("trace", "generator", "local", "datasheet"):
            continue
        overrides = [f"{group}={path.stem}", "workload.requests=8", "workload.clip=true"]
        if path.stem in ("llama3_70b", "llama3_70b_fp8", "mixtral_8x7b", "qwen3_235b_fp8"):
            overrides.append("hardware.tensor_parallel=4")
        if path.stem in ("deepseek_v3", "kimi_k2_5", "minimax_m2_5"):
            overrides += ["hardware=h200", "hardware.tensor_parallel=8"]
        assert simulate(*overrides).summary["requests"]["finished"] == 8, path


def test_results_do_not_depend_on_the_hash_seed(tmp_path):
    settings = (
        "-m policy=fair,mlfq,srpt workload=multi_turn workload.requests=60 tiers=three "
        "kv.blocks=200 +workload.tenants={a:1,b:2,c:3}"
    )
    seen = set()
    for seed in "12":
        command("run", tmp_path, *settings.split(), *QUIET, env={"PYTHONHASHSEED": seed})
        seen.add(tuple(path.read_text() for path in sorted(tmp_path.glob("out/*/requests.csv"))))
    assert [len(files) for files in seen] == [3]


def test_a_sweep_prints_a_notice_once_and_each_job_keeps_it(tmp_path):
    process = command(
        "run", tmp_path, "-m", "seed=0,1", "policy=priority", "workload.requests=5", *QUIET
    )
    assert process.stderr.count("every request has the same priority") == 1
    for job in "01":
        (notice,) = read(tmp_path / f"out/{job}/summary.json")["run"]["notices"]
        assert notice.startswith("every request has the same priority")


def test_a_simulation_imports_no_torch(tmp_path):
    process = command(
        "run", tmp_path, *QUIET, "workload.requests=5", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = set(re.findall(r"\| +(\w+)$", process.stderr, re.MULTILINE))
    assert "simpy" in imported
    assert not imported & {"torch", "transformers", "numba", "wandb", "matplotlib"}


@pytest.mark.parametrize("users", [None, "2"])
def test_a_command_leaves_the_variable_for_blas_threads_as_it_was(tmp_path, monkeypatch, users):
    """So torch, which loads later, takes as many threads as it would have."""
    for name in ("OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    env = {"OPENBLAS_NUM_THREADS": users} if users else {}
    show = "wandb.group=${oc.env:OPENBLAS_NUM_THREADS,null}"
    command("run", tmp_path, *QUIET, "workload.requests=5", show, env=env)
    assert read(tmp_path / "out/summary.json")["config"]["wandb"]["group"] == users


@pytest.mark.parametrize(
    "overrides, message",
    [
        ("policy.token_budget=0", "policy.token_budget must be a whole number, 1 or more, not 0"),
        (
            "policy.preemption=teleport",
            "policy.preemption must be one of recompute, swap, auto, drop",
        ),
        ("+policy.typo=1", "policy.typo is not a setting"),
        ("+typo=1", "typo is not a setting"),
        ("+backend.typo=1", "backend.typo is not a setting"),
        ("kv.blocks=1.5", "kv.blocks must be"),
        ("workload.rate=-1", "workload.rate must be a number above 0"),
        ("workload.rate=nan", "workload.rate must be"),
        ("workload.requests=99999999999", "workload.requests must be"),
        ("seed=-1", "seed must be"),
        ("wandb.mode=loud", "wandb.mode must be one of"),
        ("workload=trace", "workload.path must be set"),
        ("workload=trace workload.path=absent.csv", "cannot read absent.csv"),
        ("hardware=constant hardware.step_s=0", "hardware.step_s must be"),
        ("hardware=datasheet", "hardware.memory_gb must be set"),
        ("hardware.profile=absent", "hardware.profile: absent is neither"),
        ("model=llama3_70b", "the model does not fit"),
        ("model.path=./absent", "model.path: there is no file or folder"),
        ("policy._target_=absent.Mine", "policy._target_: cannot load absent.Mine"),
        ("policy._target_=json.JSONDecoder", "not a subclass of research.Policy"),
        ("+tiers.gold.share=0", "tiers.gold.share must be"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(HeadwayError, match=re.escape(message)):
        simulate(*overrides.split())


def test_a_failed_run_says_one_thing_and_neither_loses_nor_shows_an_older_result(tmp_path):
    command("run", tmp_path, *QUIET, "workload.requests=5")
    process = command("run", tmp_path, "kv.block_size=0", ok=False)
    assert process.stderr == "error: kv.block_size must be a whole number, 1 or more, not 0\n"
    assert not (tmp_path / "out/summary.json").exists()
    assert "kv.block_size" in read(tmp_path / "out/error.json")["error"]
    assert RunFolder(tmp_path / "out/previous").summary["requests"]["finished"] == 5


def test_a_profile_says_when_it_is_uncalibrated_or_out_of_range():
    sheet = simulate(
        "hardware=datasheet",
        "hardware.memory_gb=48",
        "hardware.memory_gb_per_s=864",
        "hardware.tflops=362",
        "workload.requests=3",
    )
    assert "uncalibrated" in sheet.summary["run"]["notices"][0]
    far = simulate(
        "hardware=rtx_pro_6000",
        "workload=fixed",
        "workload.prompt_tokens=30000",
        "workload.requests=2",
    )
    assert "outside the range" in far.summary["run"]["notices"][0]
    assert simulate("workload.requests=3").summary["run"]["notices"] == []


def test_a_users_own_class_keeps_its_own_defaults_and_constructor(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from research import Policy\n"
        "class LongestFirst(Policy):\n"
        "    max_batch_size = 1\n"
        "    def __init__(self, sign=1):\n"
        "        self.sign = sign\n"
        "    def rank(self, request, now):\n"
        "        return self.sign * request.prompt_tokens\n"
    )
    settings = (
        "policy._target_=mine.LongestFirst +policy.sign=-1 workload.requests=9 "
        "workload.arrivals=all_at_once hardware=constant"
    )
    command("run", tmp_path, *settings.split(), *QUIET)
    table = RunFolder(tmp_path / "out").requests()
    assert (np.diff(table["prompt_tokens"][np.argsort(table["scheduled_s"])]) <= 0).all()
    assert RunFolder(tmp_path / "out").all_steps()["running"].max() == 1


def test_the_engine_writes_outputs_and_its_folder_replays(tmp_path, tiny):
    _, model_folder = tiny()
    engine = ["backend=engine", f"model.path={model_folder}"]
    command("calibrate", tmp_path, *engine, "calibrate.seconds=1")
    (tmp_path / "out/profile.json").rename(tmp_path / "profile.json")
    settings = (
        "workload=fixed workload.prompt_tokens=20 workload.output_tokens=30 workload.rate=500 "
        "kv.blocks=8 policy=mlfq policy.preemption=auto hardware.profile=profile.json "
        "validate.repeats=2"
    )
    command("validate", tmp_path, *engine, *settings.split())
    run = RunFolder(tmp_path / "out/engine_0")
    lengths = [(row["id"], len(row["token_ids"])) for row in run.outputs()]
    assert lengths == [(str(n), 30) for n in range(12)]
    assert run.summary["preemptions"] > 0 and not run.summary["run"]["simulated"]
    entries = read(tmp_path / "out/validation.json")["runs"]
    assert [entry["same_decisions"] for entry in entries] == [True, True]


def test_the_azure_trace_replays_whole(data):
    trace = data / "traces/azure/AzureLLMInferenceTrace_conv.csv"
    summary = simulate("workload=trace", f"workload.path={trace}").summary
    assert summary["requests"]["finished"] == summary["requests"]["submitted"] == 19_366
    assert (summary["tokens"]["prompt"], summary["tokens"]["output"]) == (22_361_870, 4_088_665)


def test_mooncake_hits_what_its_hashes_allow(data):
    """On the first 1,500 requests, against a count of the leading hashes seen before."""
    overrides = [
        "workload=trace",
        f"workload.path={data}/traces/mooncake/conversation_trace.jsonl",
        "workload.requests=1500",
    ]
    run = simulate(*overrides, "policy=sequential", "hardware=constant", "kv.blocks=100000000")
    seen = set()
    expected = 0
    for job in run.results.record.jobs:
        prefixes = [job.hashes.values[: n + 1] for n in range(len(job.hashes.values))]
        known_tokens = 512 * len(seen.intersection(prefixes))
        expected += min(known_tokens, job.prompt_tokens - 1) // 16 * 16
        seen.update(prefixes)
    assert run.summary["tokens"]["cached"] == expected > 0
