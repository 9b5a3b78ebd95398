"""Text to tokens and back. Importing this imports neither transformers nor tokenizers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from engines.models.checkpoint import folder_of
from research.errors import InputError

if TYPE_CHECKING:
    import tokenizers

TOKENIZER_FILES = (
    "config.json",
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)
REPLACEMENT = "\ufffd"  # what the bytes of an incomplete character decode to
CONTEXT_TOKENS = 4  # of a prompt, that its output is decoded after

Messages = list[dict[str, str]]


class Tokenizer:
    """A model's tokenizer and chat template, from a folder or the hub."""

    def __init__(self, path: str) -> None:
        self.path = path
        folder = folder_of(path, TOKENIZER_FILES, "tokenizer_config.json")
        if not any(folder.glob("tokenizer.*")) and not (folder / "vocab.json").exists():
            raise InputError(f"{path} has no tokenizer; name one with model.tokenizer")
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise InputError(
                "text prompts need a tokenizer, which comes with Headway's `engine` extra"
            ) from error
        # No length limit, so no warning: the scheduler rejects what is too long.
        self._inner: Any = AutoTokenizer.from_pretrained(folder, model_max_length=10**9)

    def encode(self, prompt: str | Messages, *, special_tokens: bool = True) -> list[int]:
        """Returns the ids of a text, or of a chat that is ready for the assistant's answer."""
        if not isinstance(prompt, str):
            prompt = self._render_chat(prompt)
            special_tokens = False  # the template has put them in
        try:
            return list(self._inner.encode(prompt, add_special_tokens=special_tokens))
        except (TypeError, UnicodeError) as error:
            raise InputError("the prompt is not valid Unicode text") from error

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text of these tokens, leaving out the special ones."""
        text = self._inner.decode(
            token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        return str(text)

    def stream(self, stop: Sequence[str] = (), context: Sequence[int] = ()) -> TextStream:
        """Returns a stream for the output that follows the prompt `context`."""
        backend = getattr(self._inner, "backend_tokenizer", None)
        if backend is None:
            raise InputError(
                f"the tokenizer of {self.path} cannot stream text, since the tokenizers library "
                "does not run it; name another with model.tokenizer"
            )
        return TextStream(backend, stop, context)

    def _render_chat(self, messages: Messages) -> str:
        if not self._inner.chat_template:
            raise InputError(f"{self.path} has no chat template, so prompts must be plain text")
        try:
            text = self._inner.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template may raise anything
            raise InputError(f"the chat template refused these messages: {error}") from error
        return str(text)


class TextStream:
    """Turns one request's tokens into text as they come, up to the first stop string.

    It holds back half a character, and any text that may yet become a stop string.
    """

    def __init__(
        self, tokenizer: tokenizers.Tokenizer, stop: Sequence[str] = (), context: Sequence[int] = ()
    ) -> None:
        self.stopped = False  # whether a stop string has come
        self._tokenizer = tokenizer
        self._stop = stop
        self._decoder = self._decoder_after(context)
        self._undecoded: list[int] = []  # tokens for which the decoder has given no text yet
        self._held = ""  # text that may be the start of a stop string

    def push(self, token_id: int, *, last: bool = False) -> str:
        """Returns the text that is now safe to show. With `last`, nothing is held back.

        Push no more tokens after the last, or once `stopped` is true.
        """
        text = self._held + self._step(token_id)
        # One token can both complete a stop string and begin a character.
        unfinished = self._decode(self._undecoded) if self._undecoded else ""
        if last:
            text += unfinished
            searched = text
        else:
            searched = text + unfinished.rstrip(REPLACEMENT)

        stops_at = [searched.index(stop) for stop in self._stop if stop in searched]
        if stops_at:
            self.stopped = True
            return searched[: min(stops_at)]
        if last:
            return text
        safe = len(text) - self._begun_stop_length(text)
        self._held = text[safe:]
        return text[:safe]

    def _step(self, token_id: int) -> str:
        """Returns the whole characters that this token completes."""
        self._undecoded.append(token_id)
        try:
            text: str | None = self._decoder.step(self._tokenizer, token_id)
        except Exception:  # the library raises no narrower kind
            # With byte fallback, one invalid byte changes the text of the bytes before it, and the
            # decoder gives up. That text is already out, so go on from here.
            text = self._decode(self._undecoded)
            self._decoder = self._decoder_after(self._undecoded)
        if text is None:
            return ""
        self._undecoded = []
        return text

    def _decoder_after(self, context: Sequence[int]) -> tokenizers.decoders.DecodeStream:
        """A token's text can depend on what came before: some tokenizers drop a leading space."""
        from tokenizers.decoders import DecodeStream

        tail = list(context[-CONTEXT_TOKENS:])
        if self._decode(tail).endswith(REPLACEMENT):
            # The decoder would take this tail for unfinished output, and repeat it. Any word
            # serves as well to keep the leading space.
            tail = self._tokenizer.encode("a", add_special_tokens=False).ids
        return DecodeStream(tail, skip_special_tokens=True)

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True))

    def _begun_stop_length(self, text: str) -> int:
        """The length of the longest end of `text` that is the start of a stop string."""
        longest = 0
        for stop in self._stop:
            for length in range(longest + 1, len(stop)):
                if text.endswith(stop[:length]):
                    longest = length
        return longest


def check_prompt(name: str, token_ids: Sequence[object], vocab: int) -> None:
    """Raises an `InputError` about `name`, unless it has tokens and the model knows them all."""
    if not token_ids:
        raise InputError(f"{name} is empty")
    for token in token_ids:
        if type(token) is not int or not 0 <= token < vocab:
            raise InputError(
                f"{name} has token id {token!r}, and the model's ids run from 0 to {vocab - 1}"
            )
