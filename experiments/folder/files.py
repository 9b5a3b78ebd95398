"""What the result files share: their names, their version, and how each is written safely."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from research.errors import InputError

FORMAT_VERSION = 1
POLICY_PROFILE = "policy_profile.json"  # the profile that gave an engine's policy its estimates
TRAFFIC = "traffic.jsonl"  # what `serve` was sent, as a workload file
RUN_FILES = (
    "summary.json",
    "requests.csv",
    "steps.parquet",
    "timeline.parquet",
    "custom.parquet",
    "outputs.jsonl",
    "trace.json",
)
COMMAND_FILES = ("capacity.json", "validation.json", "bench.json", "plan.json", TRAFFIC)
RESULT_FILES = (*RUN_FILES, *COMMAND_FILES, "error.json", "report.html")
# What a copy of a run needs, beside its summary and its tables.
OTHER_FILES = ("outputs.jsonl", POLICY_PROFILE, TRAFFIC, "capacity.json")
JOURNAL = "journal.jsonl"  # what `serve` has served, until that is written as a run
TEXT_COLUMNS = ("id", "status", "reason", "tenant", "tier", "session")  # of requests.csv

# A spreadsheet would run such a cell as a formula. A plain signed number is not one.
FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)'*\s*[=+\-@\t\r]")


def as_text(cell: str) -> str:
    """Returns the cell with an apostrophe before it, if a spreadsheet would otherwise run it."""
    return f"'{cell}" if FORMULA.match(cell) else cell


def from_text(cell: str) -> str:
    """Undoes `as_text`."""
    bare = cell.removeprefix("'")
    return bare if FORMULA.match(bare) else cell


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a path to write. The file appears whole or not at all."""
    partial = path.with_name(f".{os.getpid()}.{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes the content with the format's version, as `read_json` expects it."""
    versioned = {"format_version": FORMAT_VERSION, **content}
    write_text(path, json.dumps(versioned, indent=1, default=str) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Raises an `InputError` if the file is missing, damaged or of another format version."""
    try:
        content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        version = content["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = getattr(error, "strerror", None) or repr(error)
        raise InputError(f"cannot read {path}: {cause}") from error
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {version}, and this release reads {FORMAT_VERSION}"
        )
    return content
