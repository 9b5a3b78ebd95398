"""What a request has generated, and the rules by which it stops."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from engines.models.text_stream import TextStream
from research.workloads.job import Job

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Token:
    id: int
    text: str  # empty while a character is incomplete, or it may be the start of a stop string
    finish_reason: FinishReason | None = None  # set on the last token


class Output:
    """One request's tokens and text. `listener` hears of each token as it comes."""

    def __init__(
        self,
        job: Job,
        prompt: list[int],
        eos: Collection[int],
        stream: TextStream | None = None,
        listener: Callable[[Token], None] | None = None,
    ) -> None:
        """The output is appended to `prompt` itself, for the caller to start a next turn from."""
        self.token_ids = prompt
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self.stops_next = False  # its next token is its last
        self._max_tokens = len(prompt) + job.output_tokens
        self._eos = eos if job.stop_at_eos else ()
        self._stream = stream
        self._listener = listener

    def append(self, token_id: int) -> None:
        """Takes the next token. Once there is a `finish_reason`, there is no next one."""
        self.token_ids.append(token_id)
        if token_id in self._eos or self.stops_next:
            self.finish_reason = "stop"
        elif len(self.token_ids) == self._max_tokens:
            self.finish_reason = "length"

        text = ""
        if self._stream:
            text = self._stream.push(token_id, last=self.finish_reason is not None)
            self.text += text
            if self._stream.stopped:
                self.finish_reason = "stop"
        if self._listener:
            self._listener(Token(token_id, text, self.finish_reason))


def why_incomplete(status: str, reason: str) -> str:
    """What a client is told of a request that ended without its last token."""
    return f"the request was not completed ({status.replace('_', ' ')}): {reason}"
