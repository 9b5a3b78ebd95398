"""`bench`, on sizes too small to mean anything."""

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
