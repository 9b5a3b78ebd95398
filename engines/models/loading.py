"""The forward passes. Each takes a ragged batch and leaves attention and the arithmetic to the kernels."""

from typing import Protocol

from torch import Tensor

from engines.kernels.reference import Inputs, Kernels
from engines.models.checkpoint import Checkpoint
from engines.models.gpt2 import GPT2
from engines.models.llama import Llama
from engines.models.weights import Weights
from research.errors import InputError

FAMILIES: dict[str, type[Llama | GPT2]] = {
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Llama,
    "gpt2": GPT2,
}


class Model(Protocol):
    def hidden(self, inputs: Inputs, caches: list[Tensor]) -> Tensor:
        """Every token's last hidden state. Writes their KV to the layers' `caches`."""

    def logits(self, hidden: Tensor) -> Tensor: ...


def check_supported(checkpoint: Checkpoint) -> None:
    """Before anything is downloaded: what would run wrongly is refused by name."""
    family = checkpoint.config.get("model_type")
    if family not in FAMILIES:
        raise InputError(
            f"the engine cannot run model_type {family!r}; it runs {', '.join(FAMILIES)}"
        )
    for key, allowed in FAMILIES[family].SUPPORTED.items():
        if (value := checkpoint.config.get(key, allowed[0])) not in allowed:
            raise InputError(f"the engine cannot run a {family} model with {key}={value!r}")
    if family != "gpt2":
        Llama.rope_settings(checkpoint.config)


def load_model(checkpoint: Checkpoint, kernels: Kernels) -> Model:
    return FAMILIES[checkpoint.config["model_type"]](
        checkpoint.config, Weights(checkpoint, kernels.device), kernels
    )
