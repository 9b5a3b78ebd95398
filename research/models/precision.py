"""The number formats of weights and KV, and how a checkpoint declares them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from research.errors import InputError
from research.settings import check

Quantization = Literal["none", "fp8", "fp8_block", "int4", "nvfp4", "mxfp4"]
KVType = Literal["bf16", "fp8"]

KV_BYTES: dict[KVType, int] = {"bf16": 2, "fp8": 1}


class Precision(NamedTuple):
    name: Quantization
    bytes_per_weight: float  # with its share of the scales


def _int4(group_size: int) -> Precision:
    """Each group has a 16-bit scale. A size of -1 is a whole row, whose scale is negligible."""
    return Precision("int4", 0.5 + max(2 / group_size, 0))


BF16 = Precision("none", 2.0)
PRECISIONS: dict[Quantization, Precision] = {
    "none": BF16,
    "fp8": Precision("fp8", 1.0),
    "fp8_block": Precision("fp8_block", 1 + 4 / 128**2),
    "int4": _int4(group_size=128),
    "nvfp4": Precision("nvfp4", 0.5 + 1 / 16),
    "mxfp4": Precision("mxfp4", 0.5 + 1 / 32),
}

# Each quantiser has its own key for the modules that it left alone.
_SPARED_KEYS = ("ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers")
_MODELOPT: dict[str, Quantization] = {"FP8": "fp8", "FP8_PB_WO": "fp8_block", "NVFP4": "nvfp4"}


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantised. Embeddings, the output head and routers never are."""

    precision: Precision = BF16
    kv_type: KVType = "bf16"
    spared: tuple[str, ...] = ()  # patterns for the modules that stay in 16 bits

    @classmethod
    def declared(cls, section: Any) -> "Scheme":
        """Reads a `quantization_config`. Raises an `InputError` for a format that is not known."""
        if not section:
            return cls()
        check("the model config's quantization_config", section, dict)
        try:
            spared = [str(each) for key in _SPARED_KEYS for each in section.get(key) or ()]
            return cls(_precision(section), _kv_type(section), tuple(spared))
        except (AttributeError, LookupError, TypeError, ZeroDivisionError) as error:
            raise InputError(
                f"the model config's quantization_config cannot be read: {error!r}"
            ) from error

    def of(self, module: str) -> Precision:
        """The precision of a module, named as in a checkpoint: `model.layers.0.mlp.up_proj`."""
        if any(_matches(pattern, module) for pattern in self.spared):
            return BF16
        return self.precision


def _matches(pattern: str, module: str) -> bool:
    if pattern.startswith("re:"):
        try:
            return bool(re.match(pattern.removeprefix("re:"), module))
        except re.error as error:
            raise InputError(f"quantization_config has a bad pattern, {pattern}: {error}") from None
    # A pattern names some run of the module's dotted parts. Multimodal models add a part to it.
    pattern = pattern.replace("language_model.", "")
    return fnmatchcase(f".{module}.", f"*.{pattern}.*")


def _precision(section: Mapping[str, Any]) -> Precision:
    method = section.get("quant_method")
    if algorithm := section.get("quant_algo"):
        if algorithm in _MODELOPT:
            return PRECISIONS[_MODELOPT[algorithm]]
        method = algorithm
    elif method in ("fp8", "fbgemm_fp8"):
        return PRECISIONS["fp8_block" if section.get("weight_block_size") else "fp8"]
    elif method == "mxfp4":
        return PRECISIONS["mxfp4"]
    elif method in ("awq", "gptq"):
        if section.get("bits", 4) == 4:
            return _int4(section.get("group_size", 128))
        method = f"{method} with {section['bits']} bits"
    elif method == "compressed-tensors":
        found = {_compressed(group["weights"]) for group in section["config_groups"].values()}
        if len(found) == 1:
            return found.pop()
        method = f"{method} with several formats"
    raise _unknown(method)


def _compressed(weights: Mapping[str, Any]) -> Precision:
    """Reads one group of the compressed-tensors library."""
    kind = f"{weights['type']}{weights['num_bits']}"
    if kind == "int4":
        return _int4(weights.get("group_size") or -1)
    if kind == "float8":
        return PRECISIONS["fp8_block" if weights.get("strategy") == "block" else "fp8"]
    if kind == "float4":
        return PRECISIONS["mxfp4" if weights.get("group_size") == 32 else "nvfp4"]
    raise _unknown(kind)


def _kv_type(section: Mapping[str, Any]) -> KVType:
    bits = (section.get("kv_cache_scheme") or {}).get("num_bits")
    return "fp8" if bits == 8 or section.get("kv_cache_quant_algo") == "FP8" else "bf16"


def _unknown(method: object) -> InputError:
    return InputError(
        f"the model's quantization_config is {method}, which Headway cannot model; "
        f"model.quantization can stand in one of {', '.join(PRECISIONS)}"
    )
