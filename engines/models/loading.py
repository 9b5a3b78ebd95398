"""Which forward pass runs which family of models.

Each takes a ragged batch, and leaves attention and the arithmetic to the kernels.
"""

from typing import Protocol

from torch import Tensor

from engines.kernels.reference import Inputs, Kernels
from engines.models.checkpoint import Checkpoint
from engines.models.gpt2 import GPT2
from engines.models.llama import Llama
from engines.models.rope import rope_settings
from engines.models.weights import Weights
from research.errors import InputError

FAMILIES: dict[str, type[Llama | GPT2]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "gpt2": GPT2,
}


class Transformer(Protocol):
    def hidden(self, inputs: Inputs, caches: list[Tensor]) -> Tensor:
        """Returns every token's last hidden state, and writes their KV to the layers' `caches`."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Applies the output head to some rows of what `hidden` returned."""


def check_supported(checkpoint: Checkpoint) -> None:
    """Raises an `InputError` that names what would run wrongly. It needs only the config."""
    config = checkpoint.config
    family = config.get("model_type")
    if family not in FAMILIES:
        raise InputError(
            f"the engine cannot run model_type {family!r}; it runs {', '.join(FAMILIES)}"
        )
    architecture = FAMILIES[family]
    for key, allowed in architecture.SUPPORTED.items():
        if key in config and config[key] not in allowed:
            raise InputError(f"the engine cannot run a {family} model with {key}={config[key]!r}")
    if architecture is Llama:
        rope_settings(config)


def load_model(checkpoint: Checkpoint, kernels: Kernels) -> Transformer:
    """Puts the weights on the kernels' device. The checkpoint must pass `check_supported`."""
    architecture = FAMILIES[checkpoint.config["model_type"]]
    return architecture(checkpoint.config, Weights(checkpoint, kernels.device), kernels)
