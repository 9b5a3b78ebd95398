"""The bodies of the requests that the server accepts, and what each kind puts in its answer.

No stream moves while a body is checked. So every list and object here has a greatest size or stops
at its first fault: finding each fault of a body made of them would take seconds.
"""

import random
import time
import uuid
from abc import ABC, abstractmethod
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError, from_json

from engines.models.text import Chat, Prompt
from research.workloads.job import Sampling
from research.workloads.settings import MAX_TOKENS

MAX_FIELDS = 128  # of any object
MAX_PROMPTS = 256
MAX_MESSAGES = 16_384

# Many clients always send these. At these values they ask for nothing, so they need not be refused.
NEUTRAL_VALUES: dict[str, list[Any]] = {
    "response_format": [{"type": "text"}],
    "service_tier": ["auto", "default"],
    "tool_choice": ["none", "auto"],  # there are never any tools
    "parallel_tool_calls": [False, True],
    "n": [1],
    "best_of": [1],
    "top_logprobs": [0],
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "repetition_penalty": [1],
    "min_p": [0],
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


def _limit_fields(fields: Any) -> Any:
    if isinstance(fields, dict) and len(fields) > MAX_FIELDS:
        raise PydanticCustomError("too_long", f"an object may have at most {MAX_FIELDS} fields")
    return fields


T = TypeVar("T")
List = Annotated[list[T], Field(fail_fast=True)]
Object = Annotated[dict[str, T], BeforeValidator(_limit_fields)]
Name = Annotated[str, Field(max_length=256)]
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
        _limit_fields(fields)
        return {name: value for name, value in fields.items() if not _is_neutral(name, value)}


class StreamOptions(_Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class GenerationRequest(_Strict, ABC):
    """What the requests of `/v1/completions` and `/v1/chat/completions` share."""

    model: str | None = None
    max_tokens: MaxTokens | None = None
    min_tokens: Annotated[int, Field(ge=0, le=MAX_TOKENS)] = 0
    temperature: Annotated[float, Field(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0  # 0 and -1 keep every token, as in vLLM
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: StopString | Annotated[List[StopString], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    priority: float = 0
    user: Name = ""  # the tenant
    safety_identifier: Name = ""  # OpenAI's newer name for it
    prompt_cache_key: str = ""  # a hint that is not needed: prefixes are matched by content
    metadata: Object[str] = {}  # labels for a stored answer, and none is stored

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Reads a JSON body, or raises a `Refusal` that names the field at fault."""
        try:
            fields = from_json(body)
        except ValueError as error:
            raise Refusal(400, f"the body: Invalid JSON: {error}") from None
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            raise _refusal_for(max(error.errors(), key=_specificity)) from None
        if request.max_tokens and request.min_tokens > request.max_tokens:
            message = f"min_tokens is more than max_tokens, which is {request.max_tokens}"
            raise Refusal(400, message, param="min_tokens")
        return request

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
    def prompts(self) -> list[Prompt]:
        """Returns one for each choice of the answer."""

    @abstractmethod
    def text_fields(self, text: str, *, first: bool) -> dict[str, Any]:
        """Returns the fields of a choice that carry its text. `first` marks the answer's start."""

    @abstractmethod
    def envelope(self, model: str) -> dict[str, Any]:
        """Returns the fields that head the answer, or each event of its stream, with a new id."""


class CompletionRequest(GenerationRequest):
    prompt: str | List[int] | List[str] | List[List[int]]
    max_tokens: MaxTokens = 16

    @field_validator("prompt", mode="before")
    @classmethod
    def _limit_prompts(cls, prompt: Any) -> Any:
        if _is_list_of_prompts(prompt) and len(prompt) > MAX_PROMPTS:
            message = f"a request may have at most {MAX_PROMPTS} prompts"
            raise PydanticCustomError("too_long", message)
        return prompt

    def prompts(self) -> list[Prompt]:
        prompts = self.prompt if _is_list_of_prompts(self.prompt) else [self.prompt]
        return cast(list[Prompt], prompts)

    def text_fields(self, text: str, *, first: bool) -> dict[str, Any]:
        return {"text": text}

    def envelope(self, model: str) -> dict[str, Any]:
        return _envelope("cmpl", "text_completion", model)


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | List[TextPart]
    name: Name | None = None

    def for_template(self) -> dict[str, str]:
        """Chat templates know neither the developer role nor content in parts."""
        role = "system" if self.role == "developer" else self.role
        content = self.content
        if not isinstance(content, str):
            content = "\n".join(part.text for part in content)
        message = {"role": role, "content": content}
        if self.name:
            message["name"] = self.name
        return message


class ChatCompletionRequest(GenerationRequest):
    messages: Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    chat_template_kwargs: Object[str | bool | int | float | None] = {}
    max_completion_tokens: MaxTokens | None = None

    @model_validator(mode="after")
    def _prefer_max_completion_tokens(self) -> Self:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self

    def prompts(self) -> list[Prompt]:
        messages = [message.for_template() for message in self.messages]
        return [Chat(messages, self.chat_template_kwargs)]

    def text_fields(self, text: str, *, first: bool) -> dict[str, Any]:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        field = "delta" if self.stream else "message"
        return {field: message}

    def envelope(self, model: str) -> dict[str, Any]:
        kind = "chat.completion.chunk" if self.stream else "chat.completion"
        return _envelope("chatcmpl", kind, model)


def _envelope(id_prefix: str, kind: str, model: str) -> dict[str, Any]:
    return {
        "id": f"{id_prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model,
    }


def _is_list_of_prompts(prompt: Any) -> bool:
    return isinstance(prompt, list) and len(prompt) > 0 and isinstance(prompt[0], str | list)


def _is_neutral(name: str, value: Any) -> bool:
    # Not `not value`: `logprobs=0` does ask for something.
    if name in NEUTRAL_WHEN_FALSE_OR_EMPTY and (value is False or value in ([], {})):
        return True
    return value is None or value in NEUTRAL_VALUES.get(name, ())


def _specificity(problem: ErrorDetails) -> tuple[bool, int, bool]:
    """Each member of a union complains. The one that got furthest into the value says the most."""
    unknown_field = problem["type"] == "extra_forbidden"
    depth = len(problem["loc"])
    right_type = not problem["type"].endswith("_type")
    return unknown_field, depth, right_type


def _refusal_for(problem: ErrorDetails) -> Refusal:
    path = [str(part) for part in problem["loc"]]
    # Its own words would name a class of ours.
    fault = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    if not path:
        return Refusal(400, f"the body: {fault}")
    if problem["type"] == "extra_forbidden":
        unknown = path[-1]
        message = f"{unknown} is not supported"
        return Refusal(400, message, param=unknown, code="unsupported_parameter")
    field = path[0]
    where = ".".join(path) if problem["type"] == "missing" else field
    return Refusal(400, f"{where}: {fault}", param=field)
