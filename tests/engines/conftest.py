import os
from functools import cache
from importlib.util import find_spec

import pytest
import torch
import transformers

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before triton is imported
    if find_spec("triton"):
        from tests.engines.interpreter import skip_wasted_work

        skip_wasted_work()

SMALL = {
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
    "rope_theta": 500.0,
}
CONFIGS = {
    "llama": ("llama", SMALL),
    "llama3": (
        "llama",
        SMALL | {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "mlp_bias": True},
    ),
    "linear_rope": (
        "llama",
        SMALL | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
    ),
    "mistral": ("mistral", SMALL | {"sliding_window": 100}),
    "qwen2": ("qwen2", SMALL),
    "qwen3": ("qwen3", SMALL | {"head_dim": 20}),
    "gpt2": ("gpt2", {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 256}),
}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` returns a small random model of transformers', and the folder of its shards."""

    @cache
    def make(name):
        family, sizes = CONFIGS[name]
        torch.manual_seed(len(name))
        config = transformers.AutoConfig.for_model(
            family, vocab_size=101, bos_token_id=None, eos_token_id=None, **sizes
        )
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        # Biases and norms too, or leaving them out would go unnoticed.
        for parameter in model.parameters():
            parameter.data.add_(0.15 * torch.randn_like(parameter))
        folder = tmp_path_factory.mktemp(name)
        model.save_pretrained(folder, max_shard_size="50KB")
        return model, str(folder)

    return lambda name="llama": make(name)
