"""Text to tokens and back. Importing this imports neither transformers nor tokenizers."""

import inspect
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from engines.models.checkpoint import folder_of
from engines.models.text_stream import TextStream
from research.errors import InputError
from research.workloads.job import Job

TOKENIZER_FILES = (
    "config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Chat:
    messages: Messages
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template


Prompt = str | list[int] | Messages | Chat


class BrokenTokenizer(InputError):
    """Its files are there, and cannot be loaded."""


class Tokenizer:
    """A model's tokenizer and chat template, from a folder or the hub."""

    def __init__(self, path: str) -> None:
        self.path = path
        folder = folder_of(path, TOKENIZER_FILES, "tokenizer_config.json", "model.tokenizer")
        if not any(folder.glob("tokenizer.*")) and not (folder / "vocab.json").exists():
            raise InputError(f"{path} has no tokenizer; name one with model.tokenizer")
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise InputError(
                "text prompts need a tokenizer, which comes with Headway's `engine` extra"
            ) from error
        try:
            # No length limit, so no warning: the scheduler rejects what is too long.
            self._inner: Any = AutoTokenizer.from_pretrained(
                folder, model_max_length=10**9, trust_remote_code=False
            )
        except Exception as error:  # each format's parser raises its own
            raise BrokenTokenizer(
                f"cannot load the tokenizer of {path}, so name one with model.tokenizer: {error}"
            ) from error

    @property
    def end_token_id(self) -> int | None:
        token_id: int | None = self._inner.eos_token_id
        return token_id

    def encode(self, prompt: str | Messages | Chat, *, special_tokens: bool = True) -> list[int]:
        """Returns the ids of a text, or of a chat that is ready for the assistant's answer."""
        if isinstance(prompt, list):
            prompt = Chat(prompt)
        if isinstance(prompt, Chat):
            prompt = self._render_chat(prompt)
            special_tokens = False  # the template has put them in
        try:
            return list(self._inner.encode(prompt, add_special_tokens=special_tokens))
        except (TypeError, UnicodeError) as error:
            raise InputError("the prompt is not valid Unicode text") from error

    def decode(self, token_ids: Sequence[int], *, special_tokens: bool = False) -> str:
        """Returns the text of these tokens, leaving out the special ones unless asked."""
        text = self._inner.decode(
            token_ids, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
        )
        return str(text)

    def stream(
        self, stop: Sequence[str] = (), context: Sequence[int] = (), min_tokens: int = 0
    ) -> TextStream:
        """Returns a stream for the output that follows the prompt `context`."""
        backend = getattr(self._inner, "backend_tokenizer", None)
        if backend is None:
            raise InputError(
                f"the tokenizer of {self.path} cannot stream text, since the tokenizers library "
                "does not run it; name another with model.tokenizer"
            )
        return TextStream(backend, stop, context, min_tokens)

    def _render_chat(self, chat: Chat) -> str:
        if not self._inner.chat_template:
            raise InputError(f"{self.path} has no chat template, so prompts must be plain text")
        self._check_variables(chat.variables)
        try:
            text = self._inner.apply_chat_template(
                chat.messages, add_generation_prompt=True, tokenize=False, **chat.variables
            )
        except Exception as error:  # a template may raise anything
            raise InputError(f"the chat template refused these messages: {error}") from error
        return str(text)

    def _check_variables(self, names: Collection[str]) -> None:
        for name in names:
            # One of these would replace the template itself with the client's.
            if name in inspect.signature(self._inner.apply_chat_template).parameters:
                raise InputError(f"chat_template_kwargs cannot set {name}, which is not a variable")
        unused = [repr(name) for name in names if name not in str(self._inner.chat_template)]
        if unused:
            _say_once(
                f"note: the chat template of {self.path} has no use for {', '.join(unused):.80}"
            )


def tokenizer_if_any(path: str) -> Tokenizer | None:
    """Token ids need none. One that is there and cannot be loaded gets a note."""
    try:
        return Tokenizer(path)
    except BrokenTokenizer as error:
        _say_once(f"note: only token ids will work: {error}")
    except InputError:
        pass
    return None


@lru_cache
def _say_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


def encode_prompt(prompt: Any, tokenizer: Tokenizer | None, vocab: int) -> list[int]:
    """Returns the checked token ids of any `Prompt`. Any thread may call it."""
    if isinstance(prompt, Chat):
        is_text = True
    elif isinstance(prompt, str | list | tuple):
        is_text = len(prompt) > 0 and isinstance(prompt[0], str | dict)
    else:
        raise InputError(
            f"the prompt must be text, token ids or chat messages, not {type(prompt).__name__}"
        )
    if isinstance(prompt, tuple):
        prompt = list(prompt)
    if is_text:
        if tokenizer is None:
            raise InputError("the model has no tokenizer, so the prompt must be token ids")
        prompt = tokenizer.encode(prompt)
    check_prompt("the prompt", prompt, vocab)
    return list(prompt)


def stream_for(job: Job, tokenizer: Tokenizer | None) -> TextStream | None:
    """Returns the stream for a job's output, or None without a tokenizer."""
    if tokenizer is not None:
        return tokenizer.stream(job.sampling.stop, job.token_ids or (), job.min_tokens)
    if job.sampling.stop:
        raise InputError("the model has no tokenizer, so stop strings cannot apply")
    return None


def check_prompt(name: str, token_ids: Sequence[object], vocab: int) -> None:
    """Raises an `InputError` about `name`, unless it has tokens and the model knows them all."""
    if not token_ids:
        raise InputError(f"{name} is empty")
    for token in token_ids:
        if type(token) is not int or not 0 <= token < vocab:
            raise InputError(
                f"{name} has token id {token!r}, and the model's ids run from 0 to {vocab - 1}"
            )
