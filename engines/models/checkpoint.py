"""Finds a model's files, on disk or on the Hugging Face hub. This module does not import torch."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from research.errors import InputError

GENERATION_CONFIG = "generation_config.json"
CONFIG_FILES = ("config.json", GENERATION_CONFIG, "hf_quant_config.json")
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")
MODEL_KEY = "model.path"


@dataclass(frozen=True)
class Checkpoint:
    """A model's config, and where to find the rest of it."""

    path: str  # a hub name, a folder or a config.json
    config: Mapping[str, Any]
    random_weights: bool = False
    tokenizer: str | None = None  # a hub name or a folder, in place of the model's own
    key: str = MODEL_KEY  # the setting that gave `path`, for errors

    @classmethod
    def open(
        cls,
        path: str,
        *,
        random_weights: bool = False,
        tokenizer: str | None = None,
        key: str = MODEL_KEY,
    ) -> "Checkpoint":
        """Reads the config. No weights are downloaded until `weight_files` asks for them."""
        file = Path(path).expanduser()
        if not file.is_file():
            file = folder_of(path, CONFIG_FILES, "config.json", key) / "config.json"
        config = read_json(file)
        # NVIDIA's ModelOpt may declare its quantisation only in a file of its own.
        beside = file.with_name("hf_quant_config.json")
        if beside.is_file() and not config.get("quantization_config"):
            declared = read_json(beside)
            config["quantization_config"] = declared.get("quantization", declared)
        return cls(path, config, random_weights, tokenizer, key)

    @property
    def dtype(self) -> str:
        """The number format that the config declares for the weights, or "" if it declares none."""
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "")

    def weight_files(self) -> list[Path]:
        """Returns the safetensors files, after downloading any that are missing."""
        folder = folder_of(self.path, WEIGHT_FILES, "model*.safetensors", self.key)
        index = folder / "model.safetensors.index.json"
        if index.is_file():
            shards = set(read_json(index).get("weight_map", {}).values())
            return [folder / shard for shard in sorted(shards)]
        files = sorted(folder.glob("*.safetensors"))
        if not files:
            raise InputError(
                f"{self.key}: {self.path} has no .safetensors weights; "
                "model.weights=random runs without them"
            )
        return files

    def generation_config(self) -> dict[str, Any]:
        """Returns generation_config.json, or nothing for a model that has none."""
        folder = folder_of(self.path, CONFIG_FILES, "config.json", self.key)
        file = folder / GENERATION_CONFIG
        is_local = Path(self.path).expanduser().exists()
        if not is_local and not file.is_file():
            _ask_for_generation_config(self.path, commit=folder.name)
        return read_json(file) if file.is_file() else {}


def folder_of(path: str, patterns: tuple[str, ...], needed: str, key: str = MODEL_KEY) -> Path:
    """Returns a local folder as it is, or a hub model's with the files that match `patterns`.

    Once those are in the hub's cache, the network is left alone. `needed` is the pattern that must
    match, for a cached folder to count. An error begins with `key`.
    """
    local = Path(path).expanduser()
    if local.is_dir():
        return local
    if local.exists():
        return local.parent
    if path.startswith((".", "/", "~")) or path.endswith(".json") or path.count("/") > 1:
        raise InputError(f"{key}: there is no file or folder {path}")
    try:
        return _snapshot(path, list(patterns), needed)
    except Exception as error:  # the hub's client raises many kinds
        cause, _, _ = str(error).strip().partition("\n")
        raise InputError(
            f"{key}: {path} is not a folder, and could not be fetched from the hub: {cause}"
        ) from error


def read_json(file: Path) -> dict[str, Any]:
    """Returns the object in one of a model's JSON files, or raises `InputError`."""
    try:
        content = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {file}: {cause}") from error
    if not isinstance(content, dict):
        raise InputError(f"{file} should hold a JSON object")
    return content


def _snapshot(name: str, patterns: list[str], needed: str) -> Path:
    from huggingface_hub import snapshot_download

    # The cache comes first. Otherwise every run would ask the hub for a newer revision, and wait
    # for a timeout where the hub cannot be reached.
    try:
        cached = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
    except FileNotFoundError:  # nothing is cached, or the client knows that files are missing
        pass
    else:
        if _is_complete(cached, needed):
            return cached
    return Path(snapshot_download(name, allow_patterns=patterns))


def _is_complete(folder: Path, needed: str) -> bool:
    """Whether `needed` is there, with all of its shards.

    The hub's client cannot tell for a cache that was filled file by file, or by an older version.
    """
    files = list(folder.glob(needed))
    if not files:
        return False
    shard = re.search(r"-of-(?P<total>\d+)$", files[0].stem)
    return shard is None or len(files) == int(shard["total"])


def _ask_for_generation_config(name: str, commit: str) -> None:
    """A cache that was filled file by file may lack it only because nobody asked."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    known_to_have_none = try_to_load_from_cache(name, GENERATION_CONFIG, revision=commit)
    if known_to_have_none:
        return
    # The client then keeps the model's list of files, and need not ask again. A model may well have
    # none, so a hub that is out of reach is no error.
    with suppress(Exception):
        snapshot_download(name, revision=commit, allow_patterns=list(CONFIG_FILES))
