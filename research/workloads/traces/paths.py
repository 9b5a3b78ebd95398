"""Reaches into JSON objects: names, nested keys such as `usage.prompt_tokens`, parallel arrays."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from research.errors import InputError

JsonObject = dict[str, Any]

ABSENT = object()  # unlike a key whose value is null
MAX_DEPTH = 8


@lru_cache(4096)
def normal(name: Any) -> str:
    """The form in which column names are compared: without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


def paths_in(value: Any, depth: int = MAX_DEPTH) -> Iterator[str]:
    """Every path that `reach` can follow. A list of objects has those of its first."""
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, dict) and depth:
        for key, item in value.items():
            yield key
            if isinstance(item, dict | list):
                yield from (f"{key}.{inner}" for inner in paths_in(item, depth - 1))


def reach(value: Any, path: str) -> Any:
    """What lies at a path, or `ABSENT`. A path through a list of objects gives a list."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        items = [reach(item, path) for item in value if isinstance(item, dict)]
        return ABSENT if items[0] is ABSENT else [None if it is ABSENT else it for it in items]
    if not isinstance(value, dict):
        return ABSENT
    if path in value:
        return value[path]
    head, dot, rest = path.partition(".")
    if dot and head in value and (found := reach(value[head], rest)) is not ABSENT:
        return found
    # A key may be in another case, or have dots of its own.
    by_name = {normal(key): item for key, item in value.items()}
    for dot_at in (at for at, character in enumerate(path) if character == "."):
        found = reach(by_name.get(normal(path[:dot_at])), path[dot_at + 1 :])
        if found is not ABSENT:
            return found
    return by_name.get(normal(path), ABSENT)


def parallel_rows(arrays: JsonObject, names: Sequence[str]) -> Iterator[JsonObject]:
    """Makes rows of an object that has a list for each column.

    The lists of these `names` must be of one length. Any other such list is a column too, and
    each row repeats the single values.
    """
    lists = {key: value for key, value in arrays.items() if isinstance(value, list)}
    first, *rest = (name for name in names if name in lists)
    count = len(lists[first])
    for name in rest:
        if len(lists[name]) != count:
            raise InputError(f"{first} has {count:,} values, and {name} has {len(lists[name]):,}")
    columns = {key: value for key, value in lists.items() if len(value) == count}
    shared = {key: value for key, value in arrays.items() if key not in lists}
    for at in range(count):
        yield shared | {key: value[at] for key, value in columns.items()}
