"""The answer to one HTTP request, whole or as a stream of events."""

import json
from collections.abc import AsyncIterator
from typing import Any

from engines.runtime.output import Token
from engines.server.client import Generation, Inbox
from engines.server.protocol import GenerationRequest, Refusal

OBFUSCATED_BYTES = 64  # an obfuscated event's size is rounded up to a multiple of this


class Answer:
    """Has a choice for each of `generations`, whose tokens all come through `inbox`."""

    def __init__(
        self, body: GenerationRequest, model: str, generations: list[Generation], inbox: Inbox
    ) -> None:
        self._body = body
        self._envelope = body.envelope(model)
        self._generations = generations
        self._inbox = inbox
        self._taken = [0] * len(generations)  # how many of its tokens each choice has had
        self._unfinished = len(generations)

    async def whole(self) -> dict[str, Any]:
        """Waits for every token. Raises a `Refusal` if any choice ends without its last."""
        while self._unfinished:
            await self._next_token()
        choices = []
        for generation in self._generations:
            output = generation.output
            choices.append(self._choice(generation, output.text, output.finish_reason, first=True))
        return self._envelope | {"choices": choices, "usage": self._usage(self._generations)}

    async def stream(self) -> AsyncIterator[str]:
        """Waits for the first token, so that a `Refusal` before it can still set the status."""
        return self._events(await self._next_event())

    async def _events(self, unsent: str) -> AsyncIterator[str]:
        try:
            while self._unfinished:
                # A write costs more than all else, so events that are already due share one.
                if self._inbox.empty():
                    yield unsent
                    unsent = ""
                unsent += await self._next_event()
            if self._body.stream_options.include_usage:
                usage = self._usage(self._generations)
                unsent += _event(self._envelope | {"choices": [], "usage": usage})
        except Refusal as refusal:
            unsent += _event(refusal.body)
        yield unsent + "data: [DONE]\n\n"

    async def _next_event(self) -> str:
        """A token with no text yet gets one too, so that a client can time it."""
        generation, token = await self._next_token()
        first = self._taken[generation.index] == 1
        choice = self._choice(generation, token.text, token.finish_reason, first=first)
        chunk = self._envelope | {"choices": [choice]}
        options = self._body.stream_options
        if options.continuous_usage_stats:
            chunk["usage"] = self._usage([generation])
        if options.include_obfuscation:
            chunk["obfuscation"] = "x" * (-len(_event(chunk)) % OBFUSCATED_BYTES)
        return _event(chunk)

    async def _next_token(self) -> tuple[Generation, Token]:
        news = await self._inbox.get()
        if isinstance(news, Refusal):
            raise news
        generation, token = news
        self._taken[generation.index] += 1
        if token.finish_reason:
            self._unfinished -= 1
        return news

    def _choice(
        self, generation: Generation, text: str, finish_reason: str | None, *, first: bool
    ) -> dict[str, Any]:
        return {
            "index": generation.index,
            **self._body.text_fields(text, first=first),
            "logprobs": None,
            "finish_reason": finish_reason,
        }

    def _usage(self, generations: list[Generation]) -> dict[str, Any]:
        prompt_tokens = sum(each.job.prompt_tokens for each in generations)
        completion_tokens = sum(self._taken[each.index] for each in generations)
        cached_tokens = sum(each.cached_tokens for each in generations)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"
