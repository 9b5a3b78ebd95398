"""Finds a model's files, on disk or on the Hugging Face hub. Importing this does not import torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from research.errors import InputError

CONFIG_FILES = ("config.json", "generation_config.json")
WEIGHT_FILES = ("model*.safetensors", "model.safetensors.index.json")


@dataclass(frozen=True)
class Checkpoint:
    path: str  # a hub name, a folder or a config.json
    config: Mapping[str, Any]
    random_weights: bool = False

    @classmethod
    def open(cls, path: str, *, random_weights: bool = False) -> "Checkpoint":
        local = Path(path).expanduser()
        file = (
            local
            if local.is_file()
            else folder_of(path, CONFIG_FILES, "config.json") / "config.json"
        )
        return cls(path, read_json(file), random_weights)

    @property
    def dtype(self) -> str:
        """The number format that the config declares for the weights, or "" if it declares none."""
        return str(self.config.get("dtype") or self.config.get("torch_dtype") or "")

    def weight_files(self) -> list[Path]:
        folder = folder_of(self.path, WEIGHT_FILES, "model*.safetensors")
        if (index := folder / "model.safetensors.index.json").is_file():
            return [
                folder / name
                for name in sorted(set(read_json(index).get("weight_map", {}).values()))
            ]
        if files := sorted(folder.glob("*.safetensors")):
            return files
        raise InputError(
            f"model.path: {self.path} has no .safetensors weights; model.weights=random runs without them"
        )

    def eos_token_ids(self) -> frozenset[int]:
        configs = [self.config]
        if not self.random_weights:
            file = folder_of(self.path, CONFIG_FILES, "config.json") / "generation_config.json"
            configs += [read_json(file)] if file.is_file() else []
        listed = [config.get("eos_token_id") for config in configs]
        return frozenset(
            token
            for ids in listed
            if ids is not None
            for token in (ids if isinstance(ids, list) else [ids])
        )


def folder_of(path: str, patterns: tuple[str, ...], needed: str) -> Path:
    """A local folder as it is, or a hub model's. Once `needed` has been downloaded, the network is left alone."""
    local = Path(path).expanduser()
    if local.exists():
        return local if local.is_dir() else local.parent
    if path.startswith((".", "/", "~")) or path.endswith(".json") or path.count("/") > 1:
        raise InputError(f"model.path: there is no file or folder {path}")
    from huggingface_hub import constants, snapshot_download

    cache = Path(constants.HF_HUB_CACHE, f"models--{path.replace('/', '--')}")
    if (ref := cache / "refs" / "main").is_file() and _is_complete(
        folder := cache / "snapshots" / ref.read_text(), needed
    ):
        return folder
    try:
        return Path(snapshot_download(path, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client raises many kinds
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"model.path: {path} is not a folder, and could not be fetched from the hub: {cause}"
        ) from error


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"model.path: cannot read {file}: {getattr(error, 'strerror', None) or error}"
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"model.path: {file} should hold a JSON object")
    return content


def _is_complete(folder: Path, needed: str) -> bool:
    """A sharded download may have been interrupted: the shards' names say how many there should be."""
    files = list(folder.glob(needed))
    shards = files[0].stem.partition("-of-")[2] if files else ""
    return bool(files) and (not shards.isdigit() or len(files) == int(shards))
