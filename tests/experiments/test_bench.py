"""`bench`, on sizes too small to mean anything."""

import pytest

from experiments.benchmarks import aisimulate
from experiments.benchmarks.simulator import bench_simulator
from experiments.config.compose import compose_setup, path_override
from research.errors import InputError
from research.workloads.settings import Trace
from research.workloads.traces.reader import read_trace
from tests.experiments.support import command, read


def test_random_gpt2_weights_give_the_peer_the_same_model(tmp_path):
    """GPT-2 has a `c_proj.bias`, which must not be taken for a Llama's missing bias."""
    workload = "bench.workloads.long_prompts"
    settings = (
        "model=gpt2 model.weights=random model.config.n_layer=1 model.config.vocab_size=512 "
        "backend.kernels=reference kv.blocks=16 bench.repeats=1 bench.workloads.benchmark=null "
        f"{workload}.batch=2 {workload}.lengths.requests=2 "
        f"{workload}.lengths.prompt_tokens=16 {workload}.lengths.output_tokens=4"
    )
    command("bench", tmp_path, "backend.device=cpu", *settings.split())
    result = read(tmp_path / "out/bench.json")["engine"]
    assert result["logit_error"] < 1e-3
    assert [entry["same_tokens"] for entry in result["workloads"]["long_prompts"].values()] == [
        2,
        2,
    ]


def test_the_host_suite_times_a_checkout_through_its_commands(tmp_path):
    command("bench", tmp_path, "bench.suites=[host]", "bench.repeats=1")
    (times_us,) = read(tmp_path / "out/bench.json")["host"].values()
    assert times_us["both"] == times_us["scheduling"] + times_us["batch preparation"]
    assert len(times_us) == 4
    assert min(times_us.values()) > 0


TURNS = """\
{"session": "a", "arrival_s": 0, "prompt_tokens": 128, "output_tokens": 2, "hash_ids": [1, 2]}
{"session": "b", "arrival_s": 1, "prompt_tokens": 130, "output_tokens": 3, "hash_ids": [3, 2]}
{"session": "a", "think_s": 5, "prompt_tokens": 200, "output_tokens": 4, "hash_ids": [1, 2, 4]}
"""
FAKE_AISIMULATE = """\
#!/bin/sh
mkdir -p "$6"
echo '{"mean_ttft_ms": 1, "mean_tpot_ms": 2, "mean_e2e_latency_ms": 3, "completed_requests": 2,
       "first_admission_prefix_cache_reused_ratio": 0.5}' > "$6/prediction.json"
"""


def test_aisimulate_gets_the_sessions_and_the_prefixes_of_a_trace(tmp_path):
    """Equal hashes after unequal ones are different blocks, and a last part has its own id."""
    path = tmp_path / "turns.jsonl"
    path.write_text(TURNS)
    jobs = read_trace(Trace(path=str(path), hash_block_tokens=64), None, {}).jobs
    rows = list(aisimulate.mooncake_rows(jobs, 64))
    assert [row.pop("hash_ids") for row in rows] == [[0, 1], [2, 3, 4], [0, 1, 5, 6]]
    assert rows == [
        {"timestamp": 0, "session_id": "a", "input_length": 128, "output_length": 2},
        {"timestamp": 1000, "input_length": 130, "output_length": 3},
        {"delay": 5000, "session_id": "a", "input_length": 200, "output_length": 4},
    ]
    assert not aisimulate.why_not(jobs)
    assert "sub-agents" in aisimulate.why_not([jobs[0], jobs[1].replace(follows=jobs[0].id)])


def test_the_simulator_suite_says_where_a_peer_runs_another_case(tmp_path):
    tmp_path /= "O'Neil's"  # the paths that it passes on must be quoted
    tmp_path.mkdir()
    (tmp_path / "trace.csv").write_text("arrival_s,prompt_tokens,output_tokens\n0,9,2\n1,8,3\n")
    (tmp_path / "peer").write_text(FAKE_AISIMULATE)
    (tmp_path / "peer").chmod(0o755)
    settings = (
        "bench.suites=[simulator] bench.repeats=1 bench.aisimulate=./peer bench.trace=trace.csv "
        "bench.policies=[fcfs] bench.fleet_traces=[trace.csv]"
    )
    printed = command("bench", tmp_path, *settings.split()).stdout
    results = read(tmp_path / "out/bench.json")
    alone = results["simulator"]
    assert list(alone) == ["Headway", "AISimulate"]
    assert alone["AISimulate"]["e2e_s"] == 0.003
    assert not alone["AISimulate"]["differs"]
    ours = read(tmp_path / "out/headway/summary.json")
    assert alone["Headway"]["ttft_s"] == ours["ttft_s"]["mean"]
    assert len(results["simulator_policies"]["fcfs"]["process_s"]) == 1
    assert read(tmp_path / "out/policy_fcfs/summary.json")["run"]["labels"]["policy"] == "fcfs"

    fleet = results["simulator_fleet"]["trace.csv"]
    assert list(fleet) == ["Headway", "AISimulate", "Headway, round_robin"]
    assert "round_robin, its only router" in printed
    assert len(read(tmp_path / "out/fleet0/headway/summary.json")["replicas"]) == 8
    config = read(tmp_path / "out/fleet0/aisimulate.yaml")
    assert config["engine"]["workers"]["aggregated"]["parallelism"] == {"replicas": 8}


@pytest.mark.parametrize("name", ["it's.csv", "a, b=[c].csv", 'a"b\\.csv', "a\\'b\\"])
def test_any_path_survives_as_an_override(name):
    setup = compose_setup([path_override("bench.trace", name)], command="bench")
    assert setup.settings.bench.trace == name


@pytest.mark.parametrize(
    "override",
    [
        "bench.trace=absent.csv",
        "bench.fleet_traces=[absent.csv]",
        "bench.policies=[fcfs,absent]",
        "bench.aisimulate=./absent",
    ],
)
def test_the_simulator_suite_names_a_bad_key_before_it_runs(tmp_path, monkeypatch, override):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "trace.csv").write_text("arrival_s,prompt_tokens,output_tokens\n0,9,2\n")
    setup = compose_setup(["bench.trace='~/trace.csv'", override], tmp_path, "bench")
    key, _ = override.split("=")
    with pytest.raises(InputError, match=f"^{key}: .*absent"):
        bench_simulator(setup, setup.settings.bench)
    assert not (tmp_path / "headway").exists()
