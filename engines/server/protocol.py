"""The bodies of the requests that the server accepts, and the shapes of its answers."""

import random
import time
import uuid
from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from engines.models.text import Messages
from research.core import Sequence
from research.workloads.job import Sampling
from research.workloads.settings import MAX_TOKENS

# Many clients always send these. At these values they ask for nothing, so they need not be refused.
NEUTRAL_VALUES = {
    "response_format": {"type": "text"},
    "tool_choice": "none",
    "n": 1,
    "best_of": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
}
NEUTRAL_WHEN_FALSE_OR_EMPTY = (
    "logprobs",
    "echo",
    "store",
    "logit_bias",
    "tools",
    "tool_calls",
    "annotations",
)

StopString = Annotated[str, Field(min_length=1, max_length=256)]
MaxTokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class Refusal(Exception):
    """An error to answer with: an HTTP status, and a body in OpenAI's form."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel):
    """Converts no types, and refuses an unknown field unless its value asks for nothing."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if not _is_neutral(name, value)}


class StreamOptions(_Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(_Strict, ABC):
    """What the requests of `/v1/completions` and `/v1/chat/completions` share."""

    model: str | None = None
    max_tokens: MaxTokens | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # 0 and -1 keep every token, as in vLLM
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: StopString | Annotated[list[StopString], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    priority: float = 0
    user: Annotated[str, Field(max_length=256)] = ""  # the tenant

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Reads a JSON body, or raises a `Refusal` that names the field at fault."""
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            raise _refusal_for(max(error.errors(), key=_specificity)) from None

    def sampling(self) -> Sampling:
        """Returns how to choose the tokens. Without a `seed`, each call draws a new one."""
        return Sampling(
            temperature=self.temperature,
            top_k=self.top_k if self.top_k > 0 else None,
            top_p=self.top_p,
            seed=random.getrandbits(63) if self.seed is None else self.seed % 2**64,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
        )

    @abstractmethod
    def given_prompt(self) -> str | list[int] | Messages:
        """Returns the prompt in a form that the frontend can encode."""

    @abstractmethod
    def text_fields(self, text: str, *, first: bool) -> dict[str, Any]:
        """Returns the fields of a choice that carry its text. `first` marks the answer's start."""

    @abstractmethod
    def envelope(self, model: str) -> dict[str, Any]:
        """Returns the fields that head the answer, or each event of its stream, with a new id."""


class CompletionRequest(GenerationRequest):
    prompt: str | list[int] | list[str] | list[list[int]]
    max_tokens: MaxTokens = 16

    def given_prompt(self) -> str | list[int]:
        match self.prompt:
            case [str() | list() as only_prompt]:
                return only_prompt
            case [str() | list(), *_]:
                message = "several prompts in one request are not supported"
                raise Refusal(400, message, param="prompt", code="unsupported_parameter")
        return cast(str | list[int], self.prompt)

    def text_fields(self, text: str, *, first: bool) -> dict[str, Any]:
        return {"text": text}

    def envelope(self, model: str) -> dict[str, Any]:
        return _envelope("cmpl", "text_completion", model)


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def for_template(self) -> dict[str, str]:
        """Chat templates know neither the developer role nor content in parts."""
        role = "system" if self.role == "developer" else self.role
        if isinstance(self.content, str):
            return {"role": role, "content": self.content}
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class ChatCompletionRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: MaxTokens | None = None

    @model_validator(mode="after")
    def _prefer_max_completion_tokens(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def given_prompt(self) -> Messages:
        return [message.for_template() for message in self.messages]

    def text_fields(self, text: str, *, first: bool) -> dict[str, Any]:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        field = "delta" if self.stream else "message"
        return {field: message}

    def envelope(self, model: str) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self.stream else "chat.completion"
        return _envelope("chatcmpl", kind, model)


def usage(sequence: Sequence, generated: int) -> dict[str, Any]:
    """Returns an answer's `usage`, once `generated` tokens have been sent."""
    prompt_tokens = sequence.job.prompt_tokens
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": generated,
        "total_tokens": prompt_tokens + generated,
        "prompt_tokens_details": {"cached_tokens": sequence.cached_tokens},
    }


def _envelope(id_prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {
        "id": f"{id_prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }


def _is_neutral(name: str, value: Any) -> bool:
    # Not `not value`: `logprobs=0` does ask for something.
    if name in NEUTRAL_WHEN_FALSE_OR_EMPTY and (value is False or value in ([], {})):
        return True
    return value is None or value == NEUTRAL_VALUES.get(name)


def _specificity(problem: ErrorDetails) -> tuple[bool, int, bool]:
    """Each member of a union complains. The one that got furthest into the value says the most."""
    unknown_field = problem["type"] == "extra_forbidden"
    depth = len(problem["loc"])
    right_type = not problem["type"].endswith("_type")
    return unknown_field, depth, right_type


def _refusal_for(problem: ErrorDetails) -> Refusal:
    path = [str(part) for part in problem["loc"]]
    if not path:
        return Refusal(400, f"the body: {problem['msg']}")
    if problem["type"] == "extra_forbidden":
        unknown = path[-1]
        message = f"{unknown} is not supported"
        return Refusal(400, message, param=unknown, code="unsupported_parameter")
    field = path[0]
    where = ".".join(path) if problem["type"] == "missing" else field
    return Refusal(400, f"{where}: {problem['msg']}", param=field)
