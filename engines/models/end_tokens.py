"""Which tokens end an output. A model may name them in any of three places."""

from engines.models.checkpoint import Checkpoint
from engines.models.text import Tokenizer
from research.errors import InputError


def end_token_ids(checkpoint: Checkpoint) -> frozenset[int]:
    """Returns all that the config, the generation config and the tokenizer name.

    Random weights download nothing, so for them only the config counts.
    """
    named = [checkpoint.config.get("eos_token_id")]
    if not checkpoint.random_weights:
        named.append(checkpoint.generation_config().get("eos_token_id"))
        named.append(_named_by_tokenizer(checkpoint.tokenizer or checkpoint.path))

    ids: set[int] = set()
    for entry in named:
        if isinstance(entry, list):
            ids.update(entry)
        elif entry is not None:
            ids.add(entry)
    return frozenset(ids)


def _named_by_tokenizer(path: str) -> int | None:
    """Returns None if there is no tokenizer, since token ids need none."""
    try:
        return Tokenizer(path).end_token_id
    except InputError:
        return None
