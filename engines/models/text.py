"""Text to tokens and back."""

from collections.abc import Callable, Sequence
from typing import Any

from engines.models.checkpoint import folder_of
from research.errors import InputError

TOKENIZER_FILES = (
    "config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)
Messages = list[dict[str, str]]


class Tokenizer:
    def __init__(self, path: str) -> None:
        folder = folder_of(path, TOKENIZER_FILES, "tokenizer_config.json")
        if not any(folder.glob("tokenizer.*")) and not (folder / "vocab.json").exists():
            raise InputError(f"{path} has no tokenizer; name one with model.tokenizer")
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise InputError(
                "text prompts need a tokenizer, which comes with Headway's `engine` extra"
            ) from error
        self._inner: Any = AutoTokenizer.from_pretrained(folder, model_max_length=10**9)
        self.path = path

    def encode(self, prompt: str | Messages, *, special_tokens: bool = True) -> list[int]:
        if not isinstance(prompt, str):
            if not self._inner.chat_template:
                raise InputError(f"{self.path} has no chat template, so prompts must be plain text")
            try:
                prompt = str(
                    self._inner.apply_chat_template(
                        prompt, add_generation_prompt=True, tokenize=False
                    )
                )
            except Exception as error:  # a template may raise anything
                raise InputError(f"the chat template refused these messages: {error}") from error
            special_tokens = False  # the template has put them in
        try:
            return list(self._inner.encode(prompt, add_special_tokens=special_tokens))
        except (TypeError, UnicodeError) as error:
            raise InputError("the prompt is not valid Unicode text") from error

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(
            self._inner.decode(
                token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )


class TextStream:
    """Turns tokens into text as they come, holding back half a character and what may yet become a stop string."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        stop: Sequence[str] = (),
        context: Sequence[int] = (),
    ) -> None:
        self._decode, self._stop = decode, stop
        # A token's text can depend on the one before, so each is decoded after some whose text is already out.
        self._window = list(context[-4:])
        self._settled = len(self._window)
        self._held = ""
        self.stopped = False

    def push(self, token_id: int, *, last: bool = False) -> str:
        self._window.append(token_id)
        before, after = self._decode(self._window[: self._settled]), self._decode(self._window)
        new = after[len(before) :]
        partial = not last and new.endswith("\ufffd")
        text = self._held + (new.rstrip("\ufffd") if partial else new)
        if found := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        if partial:
            return ""
        if new:
            self._window = self._window[self._settled :]
            self._settled = len(self._window)
        begun = (
            size
            for stop in self._stop
            for size in range(1, len(stop))
            if text.endswith(stop[:size])
        )
        cut = len(text) - (0 if last else max(begun, default=0))
        self._held = text[cut:]
        return text[:cut]
