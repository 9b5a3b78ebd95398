"""Which tokens end an output. A model may name them in any of three places."""

from collections.abc import Mapping
from typing import Any

from engines.models.checkpoint import Checkpoint
from engines.models.text import Tokenizer, tokenizer_if_any
from research.errors import InputError


def tokenizer_of(checkpoint: Checkpoint) -> Tokenizer | None:
    """Random weights download nothing, so they have none."""
    if checkpoint.random_weights:
        return None
    return tokenizer_if_any(checkpoint.tokenizer or checkpoint.path)


def end_token_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> frozenset[int]:
    """Returns all that the config, the generation config and the tokenizer name."""
    ids = _named_in(checkpoint.config, f"config.json of {checkpoint.path}")
    if not checkpoint.random_weights:
        generation = checkpoint.generation_config()
        ids += _named_in(generation, f"generation_config.json of {checkpoint.path}")
    if tokenizer and tokenizer.end_token_id is not None:
        ids.append(tokenizer.end_token_id)
    return frozenset(ids)


def _named_in(config: Mapping[str, Any], file: str) -> list[int]:
    named = config.get("eos_token_id")
    if named is None:
        return []
    ids = list(named) if isinstance(named, list) else [named]
    if not all(isinstance(each, int) for each in ids):
        raise InputError(
            f"{file}: eos_token_id must be a token id or a list of them, not {named!r}"
        )
    return ids
