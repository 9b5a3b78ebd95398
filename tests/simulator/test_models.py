"""Models as groups of layers, against published sizes and what transformers builds."""

import csv
import json

import pytest

from engines.models.checkpoint import Checkpoint
from experiments.config.compose import compose_setup
from research import InputError, Shape
from research.models.layers import DoesNotFit
from research.models.reading import read_model, stored_model
from simulator.cost.attention import within
from tests.experiments.support import simulate
from tests.released.support import STORED, read_json
from tests.simulator.support import gpu, kernels_only, model, preset

LLAMA = preset("model", "llama3_8b")["config"]
PRESETS = {
    "qwen3_30b_a3b": "Qwen3-30B-A3B",
    "qwen3_235b_fp8": "Qwen3-235B-A22B-FP8",
    "gpt_oss_20b": "gpt-oss-20b",
    "gpt_oss_120b": "gpt-oss-120b",
    "mixtral_8x7b": "Mixtral-8x7B-v0.1",
    "deepseek_v3": "DeepSeek-V3",
    "llama3_70b_fp8": "Llama-3.1-70B-Instruct-FP8",
    "qwen3_5_35b_a3b": "Qwen3.5-35B-A3B",
    "gemma4_26b_a4b": "gemma-4-26B-A4B",
    "kimi_k2_5": "Kimi-K2.5",
    "minimax_m2_5": "MiniMax-M2.5",
}


def answers(data):
    with (data / "models/answers.csv").open() as file:
        return {row.pop("model"): row for row in csv.DictReader(file)}


def decodes(count, context):
    return Shape((), count, count * context, context, count)


def test_real_checkpoints_have_their_published_sizes(data):
    rows = answers(data)
    assert len(rows) == 17
    for name, row in rows.items():
        shape = compose_setup([f"model.path={data / 'models' / name}", "kv.dtype=bf16"]).shape
        active = shape.active_layer_weights + shape.embedding_weights
        assert shape.weights == pytest.approx(int(row["total_params"]), rel=1e-3), name
        assert active == pytest.approx(int(row["active_params"]), rel=1e-3), name
        assert shape.weight_bytes == pytest.approx(int(row["weight_bytes"]), rel=2e-3), name
        windowed = int(row["windowed_kv_bytes_per_token"])
        assert shape.windowed_kv_bytes_per_token == windowed, name
        assert shape.kv_bytes_per_token == int(row["kv_bytes_per_token"]) + windowed, name
        assert shape.state_bytes == int(row["state_bytes_per_request"]), name
        assert max(group.window or 0 for group in shape.attention) == int(row["window"]), name
        assert stored_model(json.loads(json.dumps(shape.to_json()))) == shape


def test_real_checkpoints_simulate_on_gpus_that_hold_them_and_say_what_is_estimated(data):
    for name in answers(data):
        summary = simulate(
            f"model.path={data / 'models' / name}",
            "hardware=h200",
            "hardware.tensor_parallel=8",
            "workload.requests=6",
        ).summary
        assert summary["requests"]["finished"] == 6, name
        assert 0 < summary["utilization"]["bandwidth"] < 1, name
        assert 0 < summary["utilization"]["compute"] < 1, name
        # Gemma's full layers have heads of 512, and nvfp4 was timed on the B200 alone.
        is_timed = not name.startswith("gemma-4") and "NVFP4" not in name
        assert summary["run"]["profile"]["calibrated"] == is_timed, name
        is_hybrid = answers(data)[name]["state_bytes_per_request"] != "0"
        assert ("recurrent layers" in " ".join(summary["run"]["notices"])) == is_hybrid, name


@pytest.mark.parametrize(
    "overrides, untimed",
    [
        ("hardware=a100 kv.dtype=fp8", "attention over fp8 KV"),
        ("hardware=a100 model.quantization=int4", "int4 matrices"),
        ("hardware=rtx_pro_6000 model=qwen3_30b_a3b", "bf16 experts"),
        ("hardware=rtx_pro_6000 model=qwen3_5_35b_a3b", "recurrent layers"),
    ],
)
def test_a_part_that_the_profile_has_no_timings_of_is_named(overrides, untimed):
    about = simulate(*overrides.split(), "workload.requests=2").summary["run"]
    assert not about["profile"]["calibrated"]
    assert "uncalibrated" in about["notices"][0] and untimed in about["notices"][0]


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_is_its_checkpoint(data, name):
    config = Checkpoint.open(str(data / "models" / PRESETS[name])).config
    assert compose_setup([f"model={name}"]).shape == read_model(config)


def test_a_config_that_transformers_saved_again_is_the_same_model(data, tmp_path):
    transformers = pytest.importorskip("transformers")
    for name in answers(data):
        given = read_json(data / "models" / name / "config.json")
        shape = read_model(given)
        if given["model_type"] in transformers.CONFIG_MAPPING:
            transformers.AutoConfig.for_model(**given).save_pretrained(tmp_path)
            saved = read_model(read_json(tmp_path / "config.json"))
            assert (saved.groups, saved.weights) == (shape.groups, shape.weights), name


@pytest.mark.parametrize(
    "declared",
    [
        {"quant_algo": None, "kv_cache_quant_algo": "FP8"},
        {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}},
    ],
)
def test_a_checkpoint_may_quantise_only_its_kv(declared):
    assert read_model(LLAMA | {"quantization_config": declared}) == read_model(LLAMA, kv_type="fp8")


@pytest.mark.parametrize(
    "family, extra",
    [
        *((family, {}) for family in ("mistral", "qwen3", "gemma", "gemma2", "gemma3_text")),
        *((family, {}) for family in ("glm", "smollm3", "starcoder2")),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 5}),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4}),
        *(
            (
                family,
                {"num_experts": 8, "num_experts_per_tok": 2, "num_key_value_heads": 4}
                | {"moe_intermediate_size": 96, "mlp_only_layers": [1]}
                | {"use_sliding_window": True, "max_window_layers": 5}
                | shared,
            )
            for family, shared in (
                ("qwen3_moe", {"decoder_sparse_step": 2}),
                ("qwen2_moe", {"shared_expert_intermediate_size": 160}),
            )
        ),
    ],
)
def test_what_a_config_leaves_out_is_as_transformers_assumes(family, extra):
    torch = pytest.importorskip("torch")
    from transformers import AutoConfig, AutoModelForCausalLM

    given = {
        "hidden_size": 512,
        "intermediate_size": 640,
        "num_attention_heads": 32,
        "num_hidden_layers": 12,
        "vocab_size": 200_000,
        "max_position_embeddings": 65536,
    } | extra
    config = AutoConfig.for_model(family, **given)
    with torch.device("meta"):
        theirs = AutoModelForCausalLM.from_config(config)
    matrices = [
        weight.numel()
        for name, weight in theirs.named_parameters()
        if weight.dim() > 1 and not name.endswith(("bias", "shared_expert_gate.weight"))
    ]
    shape = read_model(given | {"model_type": family})
    assert shape.weights == sum(matrices)

    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or 12 * ["sliding_attention" if window else ""]
    windowed = {group.window: group.count for group in shape.attention if group.window}
    sliding = kinds.count("sliding_attention")
    assert windowed == ({window: sliding} if sliding else {})
    assert shape.context_tokens == 65536


def test_layers_with_sizes_of_their_own_are_refused():
    with pytest.raises(InputError, match="per_layer_config"):
        read_model(LLAMA | {"per_layer_config": {"03": {"intermediate_size": 8}}})


def test_a_window_that_holds_the_whole_context_is_none():
    assert read_model(LLAMA | {"sliding_window": 2**20}) == read_model(LLAMA)


def test_a_dense_model_is_stored_with_the_keys_of_the_first_release():
    released = read_json(STORED / "simulated/summary.json")["run"]["model_shape"]
    stored = stored_model(released).to_json()
    assert {key: stored[key] for key in released} == released


def test_yarn_stretches_the_context():
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = LLAMA | {"max_position_embeddings": 32768, "rope_scaling": yarn}
    assert read_model(config).context_tokens == 131072


@pytest.mark.parametrize(
    "declared, bytes_per_weight",
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 0.5 + 2 / 128),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, 0.5),
        ({"quant_method": "fp8"}, 1),
        ({"quant_algo": "NVFP4"}, 0.5625),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn", "mlp"]}, 2),
        ({"quant_method": "fp8", "ignore": [r"re:model\.layers\.[01]\..*"]}, 1 + 2 / 32),
        ({"quant_method": "fp8", "ignore": ["model.layers.1."]}, 1 + 1 / 32),
        ({"quant_method": "fp8", "ignore": [r"re:model\.language_model\.layers\.7\."]}, 1 + 1 / 32),
        ({"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}, "-:.*mlp.*": {}}}, 2),
    ],
)
def test_a_format_sets_the_bytes_of_the_layers_alone(declared, bytes_per_weight):
    shape = read_model(LLAMA | {"quantization_config": declared})
    embeddings = 2 * 128256 * 4096 * 2
    assert shape.weight_bytes == embeddings + 6_979_321_856 * bytes_per_weight


@pytest.mark.parametrize(
    "change, named",
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 3}}, "gptq with 3 bits"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, "config_groups"),
        ({"quantization_config": {"quant_method": "awq", "w_bit": 8}}, "awq with 8 bits"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": ["down_proj"]}}, "one mlp"),
        ({"quantization_config": {"quant_method": "fp8", "ignore": "lm_head*"}}, "ignore must be"),
        ({"quantization_config": {"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}}, "NVFP4"),
        ({"quantization": {"bits": 4}}, "sets quantization"),
        ({"hybrid_override_pattern": "--"}, "no attention"),
        ({"layer_types": 32 * ["chunked_attention"]}, "chunked_attention"),
        ({"layer_types": ["full_attention"]}, "1 of its 32 layers"),
        ({"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(change, named):
    with pytest.raises(InputError, match=named):
        read_model(LLAMA | change)


@pytest.mark.parametrize(
    "override, named",
    [
        ("model.quantization=fp8", "fp8"),
        ("kv.dtype=fp8", "fp8 KV"),
        ("model=mixtral_8x7b", "mixtral"),
    ],
)
def test_the_engine_refuses_what_only_the_simulator_has(override, named):
    with pytest.raises(InputError, match=f"the engine cannot .*{named}"):
        _ = compose_setup(["backend=engine", "model.weights=random", override]).shape


def test_latent_kv_is_copied_to_every_gpu_and_other_kv_is_split():
    assert model("deepseek_v3").shard(8).kv_bytes_per_token == 61 * 576 * 2
    assert model("qwen3_235b_fp8").shard(8).kv_bytes_per_token == 94 * 2 * 128 * 2
    with pytest.raises(DoesNotFit, match="does not fit"):
        gpu(tensor_parallel=8).kv_tokens(model("deepseek_v3"))


def test_a_run_reports_its_memory():
    overrides = "model=llama3_70b model.quantization=fp8 kv.dtype=fp8 hardware.tensor_parallel=2"
    about = simulate(*overrides.split(), "workload.requests=2").summary["run"]
    assert about["memory"]["weight_bytes"] == pytest.approx(72.66e9, rel=1e-3)
    assert about["memory"]["kv_bytes_per_token"] == 80 * 2 * 8 * 128
    assert about["memory"]["kv_tokens"] == about["kv_blocks"] * 16


def test_a_format_that_the_gpu_lacks_saves_reading_but_not_multiplying_and_says_so():
    fp8 = read_model(LLAMA, "fp8")
    prefill = Shape([(4096, 0)], logits=1)

    def gain(name, step):
        return kernels_only(name).step_s(step) / kernels_only(name, fp8).step_s(step)

    assert 1.3 < gain("a100", decodes(1, 100)) < 2
    assert gain("a100", prefill) == pytest.approx(1, abs=0.1)
    assert 1.3 < gain("h200", prefill) < 2
    run = simulate("hardware=a100", "model.quantization=fp8", "workload.requests=1")
    assert "a100 cannot multiply fp8" in " ".join(run.summary["run"]["notices"])


def test_a_format_that_the_profile_timed_is_not_said_to_be_widened():
    fp8 = "model.quantization=fp8", "workload.requests=1"
    native = simulate(*fp8).summary
    denied = simulate(*fp8, "hardware.narrowest_float=bf16").summary
    assert denied["e2e_s"] == native["e2e_s"]
    assert denied["run"]["notices"] == [
        "hardware.narrowest_float is bf16, but fp8 weights are priced from profile h100, "
        "which has timings of them"
    ]


def test_widened_experts_are_read_faster_than_16_bit_ones_but_not_multiplied_faster():
    config = preset("model", "mixtral_8x7b")["config"]
    wide = kernels_only("a100", read_model(config))
    narrow = kernels_only("a100", read_model(config, "fp8"))
    prefill = Shape([(8192, 0)], logits=1)
    assert narrow.step_s(prefill) == pytest.approx(wide.step_s(prefill), rel=0.02)
    assert 1.3 < wide.step_s(decodes(1, 100)) / narrow.step_s(decodes(1, 100)) < 2


def test_a_replica_larger_than_a_machine_gets_a_notice_unless_its_links_are_given():
    def notices(*overrides):
        return " ".join(simulate(*overrides, "workload.requests=1").summary["run"]["notices"])

    assert "16 GPUs are taken to be linked at 450 GB/s" in notices("hardware.tensor_parallel=16")
    assert notices("hardware.tensor_parallel=16", "hardware.link_gb_per_s=50") == ""
    assert notices("hardware.tensor_parallel=8") == ""


def test_a_step_reads_only_the_experts_that_it_touches():
    shape = model("qwen3_30b_a3b")
    cost = kernels_only("h100", shape)
    all_weights_s = shape.weight_bytes / 3350e9
    assert cost.step_s(decodes(1, 10)) < all_weights_s / 2
    assert all_weights_s < cost.step_s(decodes(128, 10)) < 2 * all_weights_s


@pytest.mark.parametrize("tokens, start", [(4096, 0), (1000, 5000), (50, 0), (64, 9000)])
def test_a_window_bounds_the_keys_of_each_query(tokens, start):
    keys = sum(min(position + 1, 128) for position in range(start, start + tokens))
    pieces = within(Shape([(tokens, start)]), 128).chunks
    as_full = sum(width * first + width * (width + 1) / 2 for width, first in pieces)
    assert as_full == pytest.approx(keys, rel=0.01)


@pytest.mark.parametrize("gpu", ["h100", "rtx4090"])  # one packs its decodes, and one does not
@pytest.mark.parametrize("name", ["llama3_8b", "gpt_oss_20b"])
def test_repeated_chunks_take_as_long_as_single_steps_do(gpu, name):
    cost = kernels_only(gpu, model(name))
    # The chunk overtakes the longest decode on the way.
    singly = [Shape([(300, 50 + 300 * n)], 3, 4000 + 3 * n, 2000 + n, 3) for n in range(12)]
    repeated = list(cost.repeats_ns(singly[0], 12))
    assert repeated == [round(cost.step_s(step) * 1e9) for step in singly]


def test_repeated_steps_cross_a_window_as_single_steps_do():
    cost = kernels_only("h100", model("gpt_oss_20b"))
    singly = [decodes(4, context) for context in range(100, 160)]
    repeated = list(cost.repeats_ns(singly[0], 60))
    assert repeated == [sum(cost.repeats_ns(step, 1)) for step in singly]
    assert repeated == pytest.approx([cost.step_s(step) * 1e9 for step in singly], abs=2)


@pytest.mark.parametrize(
    "overrides, budget, cap",
    [
        ("hardware=b200", 16384, 1024),
        ("hardware=h100", 8192, 1024),
        ("hardware=a100", 2048, 256),
        ("hardware=l40s", 2048, 256),
        (
            "hardware=datasheet hardware.memory_gb=64 hardware.memory_gb_per_s=1 hardware.tflops=1",
            2048,
            256,
        ),
        ("hardware=constant", 8192, 1024),
    ],
)
def test_vllms_defaults_follow_the_gpus_memory(overrides, budget, cap):
    policy = compose_setup(["policy=vllm", *overrides.split()]).policy()
    assert (policy.token_budget, policy.max_batch_size) == (budget, cap)


def test_spread_experts_take_the_same_memory_and_stay_whole():
    shape = model("qwen3_235b_fp8")
    split = shape.shard(8)
    spread = shape.shard(8, expert_parallel=True)
    assert spread.weight_bytes == split.weight_bytes
    assert (spread.groups[-1].held, spread.groups[-1].expert.width) == (16, 1536)
    with pytest.raises(DoesNotFit, match="8 experts"):
        model("mixtral_8x7b").shard(16, expert_parallel=True)
