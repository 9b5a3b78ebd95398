"""Reads the columns that a request may do without, such as its text, hashes or tenant."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from research.workloads.job import BlockHashes, Job, Tier
from research.workloads.settings import Trace
from research.workloads.traces import cells
from research.workloads.traces.cells import BadCell, is_missing
from research.workloads.traces.numbers import FROM_CONTENT, NumberParser
from research.workloads.traces.rows import RowGroup
from research.workloads.traces.turns import SessionFinder

MAX_TOKEN_ID = 2**31 - 1
NO_CAP = re.compile(r"auto|\+?inf(inity)?|-.*|0[.,]?0*", re.IGNORECASE)  # as logs write it


class PromptEncoder(Protocol):
    """The part of a tokenizer that the reader needs."""

    def encode(
        self, prompt: str | list[dict[str, str]], *, special_tokens: bool = True
    ) -> list[int]:
        """The token ids of text, or of chat messages put through the model's template."""


class FieldParser:
    """It must see the rows of a run in order. `numbers` knows the file's decimal mark."""

    def __init__(
        self,
        settings: Trace,
        tokenizer: Callable[[], PromptEncoder],
        tiers: Mapping[str, Tier],
        numbers: NumberParser,
    ) -> None:
        self.unread_cap = ""  # the first `max_tokens` that is neither a count nor a word for none
        self._settings = settings
        self._tokenizer = tokenizer
        self._tiers = tiers
        self._numbers = numbers
        self._session_ids = SessionFinder()
        self._file = 0  # its number in a folder
        self._first_chats: dict[str, str] = {}  # for each request of a chain, where that began

    def next_file(self) -> None:
        self._file += 1
        self._session_ids.next_file()
        self._first_chats.clear()

    def with_field(self, job: Job, field: str, group: RowGroup, at: int, cell: Any) -> Job:
        """The job with what this cell adds to it."""
        match field:
            case "hash_ids":
                return job.replace(hashes=self._hashes(cell, job.prompt_tokens, group, at))
            case "id":
                return job.replace(id=str(cell).strip())
            case "tenant":
                return job.replace(tenant=str(cell).strip())
            case "priority":
                return job.replace(priority=cells.number(cell, self._numbers.mark))
            case "tier":
                name = str(cell).strip()
                if len(self._tiers) > 1 and name not in self._tiers:
                    raise BadCell(f"{cell!r} is not one of the tiers ({', '.join(self._tiers)})")
                return job.replace(tier=self._tiers.get(name, job.tier))
            case "cancel_after_s":
                return job.replace(cancel_after_ns=cells.duration_ns(cell, self._numbers.mark))
            case "max_tokens":
                return job.replace(max_tokens=self._cap(cell, group, at))
            case "session_id":
                return job.replace(session=self._session_ids.distinct(cells.label(cell)))
            case "chat" if "parent_chat" in group.columns and not is_missing(cell):
                chat = cells.label(cell)
                parent = cells.label(group.columns["parent_chat"][at])
                self._first_chats[chat] = self._first_chats.get(parent, chat)
                return job.replace(session=self._session_ids.distinct(self._first_chats[chat]))
            case "prompt_token_ids":
                ids = _token_ids(cell, job.prompt_tokens)
                return job.replace(token_ids=ids, prompt_tokens=len(ids))
            # A length or token ids beside the text come first.
            case "prompt" if job.prompt_tokens == FROM_CONTENT:
                ids = tuple(self._encode(cell, special_tokens=True))
                return job.replace(token_ids=ids, prompt_tokens=len(ids), stop_at_eos=True)
            case "answer":
                answer = self._encode(cell, special_tokens=False)
                return job.replace(output_tokens=len(answer), stop_at_eos=False)
        return job

    def _cap(self, cell: Any, group: RowGroup, at: int) -> int | None:
        """A log holds whatever its clients sent, so no value here stops the run."""
        if is_missing(cell) or NO_CAP.fullmatch(str(cell).strip()):
            return None
        try:
            return cells.count(cell, self._numbers.mark) or None
        except BadCell as error:
            self.unread_cap = self.unread_cap or str(group.error("max_tokens", at, str(error)))
            return None

    def _hashes(self, cell: Any, prompt_tokens: int, group: RowGroup, at: int) -> BlockHashes:
        size = self._settings.hash_block_tokens or group.format.hash_block_tokens
        if size is None and "hash_block_tokens" in group.columns:
            size = cells.count(group.columns["hash_block_tokens"][at], self._numbers.mark)
        if not size:
            raise BadCell(
                "set workload.hash_block_tokens to the number of tokens that each hash stands for"
            )
        values = cells.integers(cell)
        if len(values) > math.ceil(prompt_tokens / size):
            raise BadCell(
                f"{len(values)} hashes of {size} tokens are too many; "
                "set workload.hash_block_tokens"
            )
        if values and "hash_scope" in group.columns:
            # Hashes are chained, so a first one of its own keeps a scope apart from the others.
            scoped = f"{self._file} {cells.label(group.columns['hash_scope'][at])} {values[0]}"
            values = (int.from_bytes(scoped.encode()), *values[1:])
        return BlockHashes(values, size, min(prompt_tokens, len(values) * size))

    def _encode(self, cell: Any, *, special_tokens: bool) -> list[int]:
        if _is_chat(cell):
            cell = [message | {"content": _text_of(message.get("content"))} for message in cell]
        elif not isinstance(cell, str):
            raise BadCell("it is neither text nor a list of chat messages")
        return self._tokenizer().encode(cell, special_tokens=special_tokens)


def _is_chat(cell: Any) -> bool:
    if not isinstance(cell, list) or not cell:
        return False
    return all(isinstance(message, dict) for message in cell)


def _text_of(content: Any) -> str:
    """A message's content is text, a list of parts, or null beside a call to a tool."""
    match content:
        case None:
            return ""
        case str(text) | {"text": str(text)}:
            return text
        case list(parts):
            return "\n".join(map(_text_of, parts))
    raise BadCell(f"only text can be measured, and a message has {cells.quoted(content)}")


def _token_ids(cell: Any, prompt_tokens: int) -> tuple[int, ...]:
    ids = cells.integers(cell)
    if prompt_tokens not in (FROM_CONTENT, len(ids)) or max(ids, default=0) > MAX_TOKEN_ID:
        raise BadCell(
            f"it should hold {prompt_tokens} token ids, each below 2**31, and has {len(ids)}"
        )
    return ids
