"""An output's text as its tokens come. Importing this does not import tokenizers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers

REPLACEMENT = "\ufffd"  # what the bytes of an incomplete character decode to
CONTEXT_TOKENS = 4  # of a prompt, that its output is decoded after


class TextStream:
    """Turns one request's tokens into text as they come, up to the first stop string.

    It holds back half a character, and any text that may yet become a stop string. One that is
    complete within the first `min_tokens` tokens is only text.
    """

    def __init__(
        self,
        tokenizer: tokenizers.Tokenizer,
        stop: Sequence[str] = (),
        context: Sequence[int] = (),
        min_tokens: int = 0,
    ) -> None:
        self.stopped = False  # whether a stop string has come
        self._tokenizer = tokenizer
        self._stop = stop
        self._tokens_owed = min_tokens
        self._decoder = self._decoder_after(context)
        self._undecoded: list[int] = []  # tokens for which the decoder has given no text yet
        self._held = ""  # text that may be the start of a stop string

    def push(self, token_id: int, *, last: bool = False) -> str:
        """Returns the text that is now safe to show. With `last`, nothing is held back.

        Push no more tokens after the last, or once `stopped` is true.
        """
        text = self._held + self._step(token_id)
        self._tokens_owed -= 1
        # One token can both complete a stop string and begin a character.
        unfinished = self._decode(self._undecoded) if self._undecoded else ""
        if last:
            text += unfinished
            searched = text
        else:
            searched = text + unfinished.rstrip(REPLACEMENT)
        if not self._stop:
            return text

        stop_at = self._find_stop(searched) if self._tokens_owed < 0 else None
        if stop_at is not None:
            self.stopped = True
            return searched[:stop_at]
        if last:
            return text
        safe = self._find_begun_stop(text)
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

    def _find_stop(self, text: str) -> int | None:
        """Where the first stop string begins, of those that end after the text that was held."""
        starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stop]
        return min((start for start in starts if start >= 0), default=None)

    def _find_begun_stop(self, text: str) -> int:
        """Where the longest end of `text` that may become a stop string begins."""
        for start in range(len(text)):
            end = text[start:]
            if any(stop.startswith(end) for stop in self._stop):
                return start
        return len(text)
