"""The requests that the server accepts, and the shapes of its answers."""

import random
import time
import uuid
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from research.core.sequence import Sequence
from research.workloads.job import Sampling
from research.workloads.settings import MAX_TOKENS

# Many clients always send these. At these values they ask for nothing, so they need not be refused.
NEUTRAL = {
    "response_format": {"type": "text"},
    "tool_choice": "none",
    "n": 1,
    "best_of": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
}
NEUTRAL_FLAGS = (
    "logprobs",
    "echo",
    "store",
    "logit_bias",
    "tools",
    "tool_calls",
    "annotations",
)  # neutral when false or empty

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, fields: Any) -> Any:
        def asks(name: str, value: Any) -> bool:
            if name in NEUTRAL_FLAGS and (value is False or value in ([], {})):
                return False
            return value is not None and value != NEUTRAL.get(name)

        return (
            {name: value for name, value in fields.items() if asks(name, value)}
            if isinstance(fields, dict)
            else fields
        )


class StreamOptions(_Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Ask(_Strict):
    """What the two kinds of request share."""

    model: str | None = None
    max_tokens: Tokens | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # 0 and -1 keep every token, as in vLLM
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    priority: float = 0
    user: Annotated[str, Field(max_length=256)] = ""  # the tenant

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            # Of a union's complaints, the one that got furthest, past the type of its value.
            problem = max(
                error.errors(),
                key=lambda each: (
                    each["type"] == "extra_forbidden",
                    len(each["loc"]),
                    not each["type"].endswith("_type"),
                ),
            )
            path = [str(part) for part in problem["loc"]]
            if problem["type"] == "extra_forbidden":
                raise Refusal(
                    400, f"{path[-1]} is not supported", path[-1], "unsupported_parameter"
                ) from None
            where = ".".join(path) if problem["type"] == "missing" else (path or ["the body"])[0]
            raise Refusal(400, f"{where}: {problem['msg']}", path[0] if path else None) from None

    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature,
            top_k=self.top_k if self.top_k > 0 else None,
            top_p=self.top_p,
            seed=random.getrandbits(63) if self.seed is None else self.seed % 2**64,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
        )

    def given_prompt(self) -> Any:
        raise NotImplementedError

    def choice(self, text: str, first: bool) -> dict[str, Any]:
        raise NotImplementedError

    def envelope(self, model: str) -> dict[str, Any]:
        raise NotImplementedError


class Completion(Ask):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: Tokens = 16

    def given_prompt(self) -> Any:
        if not (
            isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], str | list)
        ):
            return self.prompt
        if len(self.prompt) > 1:
            raise Refusal(
                400,
                "several prompts in one request are not supported",
                "prompt",
                "unsupported_parameter",
            )
        return self.prompt[0]

    def choice(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}

    def envelope(self, model: str) -> dict[str, Any]:
        return _envelope("cmpl", "text_completion", model)


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]


class Chat(Ask):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Tokens | None = None

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def given_prompt(self) -> Any:
        return [
            {
                "role": "system" if each.role == "developer" else each.role,
                "content": each.content
                if isinstance(each.content, str)
                else "\n".join(part.text for part in each.content),
            }
            for each in self.messages
        ]

    def choice(self, text: str, first: bool) -> dict[str, Any]:
        return {
            "delta" if self.stream else "message": ({"role": "assistant"} if first else {})
            | {"content": text}
        }

    def envelope(self, model: str) -> dict[str, Any]:
        return _envelope(
            "chatcmpl", "chat.completion.chunk" if self.stream else "chat.completion", model
        )


def usage(sequence: Sequence, generated: int) -> dict[str, Any]:
    prompt = sequence.job.prompt_tokens
    counts = {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
    }
    return counts | {"prompt_tokens_details": {"cached_tokens": sequence.cached_tokens}}


def _envelope(prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {
        "id": f"{prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }
