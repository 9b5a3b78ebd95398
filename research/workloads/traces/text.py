"""Turns a file's bytes into lines of text."""

import codecs
import io
import re
from collections.abc import Generator
from typing import IO

from research.errors import InputError

MAX_LINE_CHARS = 1 << 26
MAX_DOCUMENT_CHARS = 1 << 31  # JSON that is not one record to a line has to be held whole
SAMPLE_BYTES = 1 << 17
HEAD_BYTES = 1 << 12

NARROW_ENCODINGS = ["utf_8", "cp1252"]
WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be"]


def read_lines(raw: IO[bytes], encoding: str | None) -> Generator[str, None, None]:
    """Yields the lines with their endings. An `encoding` of None is detected."""
    encoding = encoding or _detect(_sample(raw))
    raw.seek(0)
    if raw.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
        raw.seek(0)
    lines_read = 0
    with io.TextIOWrapper(raw, encoding, newline="") as text:
        try:
            while line := text.readline(MAX_LINE_CHARS):
                if len(line) == MAX_LINE_CHARS and not line.endswith("\n"):
                    line += _rest_of_document(line, text)
                lines_read += 1
                yield line
        except UnicodeError as error:
            raise InputError(_undecodable(error, lines_read, encoding)) from None


def is_comment(line: str) -> bool:
    return line.startswith(("#", "//"))


def _sample(raw: IO[bytes]) -> bytes:
    """The first part of the file that is not plain ASCII. Empty if there is none."""
    raw.seek(0)
    while block := raw.read(SAMPLE_BYTES):
        if not block.isascii() or b"\0" in block:
            break
    sample = block + raw.read(SAMPLE_BYTES)
    if len(sample) < 2 * SAMPLE_BYTES:
        return sample
    # End at a separator and on an even byte, so that no encoding has a character cut in two.
    end = 1 + max(map(sample.rfind, (b"\n", b"\r", b",", b" ")))
    return sample[: end - end % 2]


def _detect(sample: bytes) -> str:
    if not sample:
        return "utf-8"
    from charset_normalizer import from_bytes

    encodings = WIDE_ENCODINGS if _is_wide(sample[:HEAD_BYTES]) else NARROW_ENCODINGS
    # The library's own scores are made for prose, and reject or misjudge tables of numbers. So
    # take every reading that is valid, and prefer the one with the most ASCII, as a trace has.
    readings = from_bytes(
        sample,
        cp_isolation=encodings,
        threshold=float("inf"),
        preemptive_behaviour=False,  # or it would obey any "encoding=" among a user's words
    )
    best = min(readings, key=lambda reading: _non_ascii_chars(str(reading)), default=None)
    # With no valid reading, the usual encoding will fail at the line that is at fault.
    return codecs.lookup(best.encoding if best else encodings[0]).name


def _is_wide(head: bytes) -> bool:
    has_bom = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return has_bom or head.count(0) > len(head) // 4


def _non_ascii_chars(text: str) -> int:
    return len(text) - len(text.encode("ascii", "ignore"))


def _rest_of_document(start: str, text: IO[str]) -> str:
    """Only a whole JSON document may make a line longer than `MAX_LINE_CHARS`."""
    if not start.lstrip().startswith(("[", "{")):
        raise InputError(f"it has a line of more than {MAX_LINE_CHARS:,} characters")
    return text.readline(MAX_DOCUMENT_CHARS)


def _undecodable(error: UnicodeError, lines_read: int, encoding: str) -> str:
    line = lines_read + 1
    problem = str(error)
    if isinstance(error, UnicodeDecodeError):
        # Text is decoded a buffer at a time, so the byte may lie some lines ahead.
        before = error.object[: error.start].decode(error.encoding, "ignore")
        line += len(re.findall(r"\r\n?|\n", before))
        problem = f"byte {error.object[error.start]:#04x} is not valid in {encoding}"
    return f"line {line}: {problem}; set workload.encoding to the file's, or save it as UTF-8"
