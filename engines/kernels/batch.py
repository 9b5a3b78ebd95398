"""One ragged batch: every request's tokens end to end, with no padding between them.

A request appears in it by its handle, under which the device keeps its block table, its sampling
settings and the token that it sampled last.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

LAST_SAMPLED = -1  # as a token id: the one that the request sampled last, which the device knows

# The columns of `Batch.rows`: a row's first token in the batch, its number of tokens, the position
# at which they start, and where its block table begins among those of all handles.
ROW_FIELDS = 4
FIRST, COUNT, START, TABLE = range(ROW_FIELDS)


class Row(NamedTuple):
    """One request's part of a forward pass."""

    token_ids: list[int]
    start: int  # the first one's position; all before it are in the KV cache
    handle: int
    logits: range  # which of `token_ids` need them


class Decodes(NamedTuple):
    """Rows of just `LAST_SAMPLED`, which need its logits. Most are such, so they come in bulk."""

    handles: Ints
    positions: Ints


NO_DECODES = Decodes(np.empty(0, np.int32), np.empty(0, np.int32))


@dataclass
class Batch:
    """Rows as flat arrays. The first three have an entry for each token."""

    token_ids: Ints
    handles: Ints
    positions: Ints
    rows: Ints
    logit_tokens: Ints  # indexes of the tokens that need logits

    @classmethod
    def pack(cls, rows: list[Row], table_width: int, decodes: Decodes = NO_DECODES) -> "Batch":
        """The decodes come first. Each handle has room for a table of `table_width` blocks."""
        count = len(decodes.handles)
        tokens = count + sum(len(row.token_ids) for row in rows)
        token_ids, handles, positions = np.empty((3, tokens), np.int32)
        layout = np.empty((count + len(rows), ROW_FIELDS), np.int32)

        firsts = np.arange(count, dtype=np.int32)
        token_ids[:count] = LAST_SAMPLED
        handles[:count] = decodes.handles
        positions[:count] = decodes.positions
        layout[:count, FIRST] = firsts
        layout[:count, COUNT] = 1
        layout[:count, START] = decodes.positions
        layout[:count, TABLE] = decodes.handles * table_width
        if not rows:
            return cls(token_ids, handles, positions, layout, logit_tokens=firsts)

        row_tokens: list[int] = []
        row_fields: list[int] = []
        logit_tokens = list(range(count))
        for ids, start, handle, logits in rows:
            first = count + len(row_tokens)
            row_fields += (first, len(ids), start, handle * table_width)
            logit_tokens += range(first + logits.start, first + logits.stop)
            row_tokens += ids
        token_ids[count:] = row_tokens
        layout[count:] = np.reshape(row_fields, (-1, ROW_FIELDS))
        row_firsts, counts, starts, tables = layout[count:].T
        handles[count:] = np.repeat(tables // table_width, counts)
        positions[count:] = np.arange(count, tokens) + np.repeat(starts - row_firsts, counts)
        return cls(token_ids, handles, positions, layout, np.array(logit_tokens, np.int32))

    @property
    def logit_handles(self) -> Ints:
        return self.handles[self.logit_tokens]

    @property
    def logit_positions(self) -> Ints:
        return self.positions[self.logit_tokens]

    def split(self, max_tokens: int) -> list["Batch"]:
        """Cuts it into passes of at most `max_tokens`, which together give the same result."""
        begins = range(0, len(self.token_ids), max_tokens)
        if len(begins) == 1:
            return [self]
        return [self._between(begin, begin + max_tokens) for begin in begins]

    def _between(self, begin: int, end: int) -> "Batch":
        firsts, counts, starts, tables = self.rows.T
        kept_firsts = firsts.clip(begin, end)
        kept_counts = (firsts + counts).clip(begin, end) - kept_firsts
        kept_starts = starts + kept_firsts - firsts
        rows = np.stack([kept_firsts - begin, kept_counts, kept_starts, tables], axis=1)
        logit_tokens = self.logit_tokens[(begin <= self.logit_tokens) & (self.logit_tokens < end)]
        return Batch(
            token_ids=self.token_ids[begin:end],
            handles=self.handles[begin:end],
            positions=self.positions[begin:end],
            rows=rows[kept_counts > 0],
            logit_tokens=logit_tokens - begin,
        )
