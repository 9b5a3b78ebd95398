"""Reads the events of one streamed completion: when its tokens came, how many, and how it ended."""

import json
from array import array
from typing import Annotated, Any

import msgspec

from research.core import Ending
from research.results.observed import Observation
from research.workloads.settings import MAX_TOKENS

REJECTING_STATUSES = (400, 413, 422, 429, 503)  # any other error is a failure
REJECTING_TYPES = ("overloaded", "validation")  # of TGI's errors, which may have no status
# Any other finish reason, such as `abort`, `error` or `content_filter`, cuts an answer short.
NORMAL_FINISHES = (
    *("stop", "length", "tool_calls", "function_call"),  # OpenAI's
    *("eos_token", "stop_sequence"),  # TGI's
    *("eos", "end_turn", "max_tokens"),  # which gateways pass on
    "repetition",  # vLLM's, for a stop condition that the request set
)
MAX_EVENT_BYTES = 64 << 20
OPENING_BYTES = 4096  # that are kept, to show an answer that has no events

TokenCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class _PromptDetails(msgspec.Struct):
    cached_tokens: TokenCount | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: TokenCount | None = None
    completion_tokens: TokenCount | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Delta(msgspec.Struct):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def has_text(self) -> bool:
        """A chat's reasoning and tool calls are output like any other."""
        if self.delta is None:
            return bool(self.text)
        return any(msgspec.structs.astuple(self.delta))


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    error_type: Any = None


class Stream:
    """Takes a response's bytes as they come.

    Attributes:
        ending: How the request ended and why, once the server has said.
        over: Whether nothing that is still to come can matter.
    """

    def __init__(self) -> None:
        self.ending: tuple[Ending, str] | None = None
        self.over = False
        self._opening = b""
        self._unread = bytearray()  # the start of a line
        self._chunk_ns = array("q")
        self._has_text: list[bool] = []  # of each chunk
        self._usage = _Usage()

    def feed(self, data: bytes, now: int) -> None:
        self._opening = self._opening or data[:OPENING_BYTES]
        self._unread += data
        if b"\n" in data:
            *lines, self._unread = self._unread.split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and not self.over:
                    self._read(line.removeprefix(b"data:").strip(), now)
        if len(self._unread) > MAX_EVENT_BYTES:
            self._stop("failed", f"an event is longer than {MAX_EVENT_BYTES >> 20} MiB")

    def why_unfinished(self) -> str:
        """A gateway may ignore `stream`, or send an error or a page of its own with a 200."""
        if self._chunk_ns or not self._opening.strip():
            return "the stream ended without a finish_reason"
        return f"the answer is not a stream of tokens: {self._opening.decode(errors='replace')}"

    def record(self, seen: Observation) -> None:
        """Fills in the tokens that have come, and the server's counts."""
        usage = self._usage
        count = usage.completion_tokens or None  # some gateways fill in 0 for what they don't know
        seen.chunk_ns = self._chunk_ns[self._token_chunks(count)]
        seen.counted = count is not None
        seen.sequence.known += count or len(seen.chunk_ns)
        seen.prompt_tokens = usage.prompt_tokens or None
        if usage.prompt_tokens_details:
            seen.cached_tokens = usage.prompt_tokens_details.cached_tokens

    def _read(self, data: bytearray, now: int) -> None:
        if data == b"[DONE]":
            self.over = True
        elif data:
            try:
                fields = json.loads(data.decode(errors="replace"))
                event = msgspec.convert(fields, _Event, strict=False)
            except ValueError as error:
                self._stop("failed", f"an event is not the JSON of a completion: {error}")
            else:
                self._note_event(event, now)

    def _note_event(self, event: _Event, now: int) -> None:
        if event.error:
            self._note_error(event)
            return
        if event.choices:
            self._note_choice(event.choices[0], now)
        if event.usage and event.usage != _Usage():
            self._usage = event.usage

    def _note_error(self, event: _Event) -> None:
        """Only a request that has had no more than an empty opening chunk can be refused."""
        if _is_refusal(event) and self._has_text in ([], [False]):
            self._has_text.clear()
            self._stop("rejected", str(event.error))
        else:
            self._stop("failed", str(event.error))

    def _note_choice(self, choice: _Choice, now: int) -> None:
        reason = choice.finish_reason
        if reason and reason.lower() not in NORMAL_FINISHES:
            self._stop("failed", f"the server ended it with finish_reason {reason!r}")
        if choice.has_text or not self.ending:
            self._chunk_ns.append(now)
            self._has_text.append(choice.has_text)
        if reason and not self.ending:
            self.ending = "finished", ""

    def _stop(self, ending: Ending, reason: str) -> None:
        self.ending = ending, reason
        self.over = True

    def _token_chunks(self, count: int | None) -> slice:
        """Returns which chunks carried tokens, given the server's count of those.

        An empty chunk may only open or close the stream. But it may also be a special token, half
        a character, or any token of a server without a tokenizer. The count tells which.
        """
        has_text = self._has_text
        chunks = len(has_text)
        if any(has_text):
            empty_before = has_text.index(True)
            empty_after = has_text[::-1].index(True)
        else:
            empty_before = 0
            empty_after = max(chunks - 1, 0)

        if count is not None and count <= chunks:
            spare = chunks - count
            opening = min(empty_before, spare)
            closing = min(empty_after, spare - opening)
        else:
            # Where some chunks held several tokens, a long run of empty ones is end tokens.
            opening = min(empty_before, 1) if count else empty_before
            closing = min(empty_after, 1) if self.ending == ("finished", "") else 0
        return slice(opening, chunks - closing)


def _is_refusal(event: _Event) -> bool:
    """Whether an error inside a 200 stands for a status that refuses a request."""
    if not isinstance(event.error, dict):
        return event.error_type in REJECTING_TYPES
    status = event.error.get("code") or event.error.get("http_status_code")
    return str(status) in map(str, REJECTING_STATUSES)
