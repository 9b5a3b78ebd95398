"""What a request has generated, and the rules by which it stops."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from engines.models.text import TextStream
from research.core.sequence import Sequence
from research.core.step import Result


@dataclass(frozen=True)
class Token:
    id: int
    text: (
        str  # empty while a character is incomplete, or the text may be the start of a stop string
    )
    finish_reason: Literal["stop", "length"] | None = None  # set on the last token


class Output:
    def __init__(
        self,
        sequence: Sequence,
        known: list[int],
        eos: Collection[int],
        stream: TextStream | None,
        listener: Callable[[Token], None] | None = None,
    ) -> None:
        self._sequence, self._known, self._stream, self._listener = (
            sequence,
            known,
            stream,
            listener,
        )
        self._eos = eos if sequence.job.stop_at_eos else ()
        self.text = ""

    def extend(self, tokens: list[int]) -> Result:
        """Takes a step's tokens, as far as the first that ends the request."""
        output_ids, limit = self._sequence.output_ids, self._sequence.job.output_tokens
        for count, token in enumerate(tokens, 1):
            output_ids.append(token)
            self._known.append(token)
            stopped, full, text = token in self._eos, len(output_ids) == limit, ""
            if self._stream:
                text = self._stream.push(token, last=stopped or full)
                self.text += text
                stopped |= self._stream.stopped
            if self._listener:
                self._listener(
                    Token(token, text, "stop" if stopped else "length" if full else None)
                )
            if stopped or full:
                return Result(count, stopped)
        return Result(len(tokens))
