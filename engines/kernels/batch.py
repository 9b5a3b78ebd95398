"""One ragged batch: every request's tokens end to end, with no padding between them."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]


class Row(NamedTuple):
    """One request's part of a forward pass."""

    token_ids: list[int]
    start: int  # the first one's position; all before it are in the KV cache
    blocks: list[int]
    logits: range  # which of `token_ids` need them


@dataclass
class Batch:
    """Rows as flat arrays, which is how the kernels take them."""

    token_ids: Ints
    positions: Ints
    slots: Ints  # where each token's KV goes: block * block_size + offset
    # Four numbers for each row: its first token in the batch, its token count, its start, and
    # where its table begins.
    rows: Ints
    tables: Ints  # the block tables, end to end
    logit_tokens: Ints

    @classmethod
    def pack(cls, rows: list[Row], block_size: int) -> "Batch":
        token_ids = array("i")
        tables = array("i")
        layout = array("i")
        logit_tokens = array("i")
        for ids, start, blocks, logits in rows:
            first = len(token_ids)
            layout.fromlist([first, len(ids), start, len(tables)])
            for index in logits:
                logit_tokens.append(first + index)
            token_ids.fromlist(ids)
            tables.fromlist(blocks)

        row_array = np.asarray(layout).reshape(-1, 4)
        table_array = np.asarray(tables)
        firsts, counts, starts, table_starts = row_array.T
        positions = np.arange(len(token_ids), dtype=np.int32) + np.repeat(starts - firsts, counts)
        token_blocks = table_array[np.repeat(table_starts, counts) + positions // block_size]
        return cls(
            token_ids=np.asarray(token_ids),
            positions=positions,
            slots=token_blocks * block_size + positions % block_size,
            rows=row_array,
            tables=table_array,
            logit_tokens=np.asarray(logit_tokens),
        )


def split_rows(rows: list[Row], max_tokens: int) -> list[list[Row]]:
    """Cuts a step into passes of at most `max_tokens`, which together give the same result."""
    if sum(len(row.token_ids) for row in rows) <= max_tokens:
        return [rows]
    passes: list[list[Row]] = []
    room = 0
    for ids, start, blocks, logits in rows:
        done = 0
        while done < len(ids):
            if not room:
                passes.append([])
                room = max_tokens
            count = min(room, len(ids) - done)
            wanted = range(max(logits.start - done, 0), min(logits.stop - done, count))
            passes[-1].append(Row(ids[done : done + count], start + done, blocks, wanted))
            done += count
            room -= count
    return passes
