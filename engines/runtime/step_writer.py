"""Turns the scheduler's steps into a device's. It knows what the device has already been told."""

from collections.abc import Mapping

import numpy as np

from engines.executor.request_state import FIRST_HANDLE, Changes, Newcomer
from engines.executor.step_input import Draftable, StepInput
from engines.kernels.batch import LAST_SAMPLED, Decodes, Row
from engines.runtime.output import Output
from research.core import Blocks, Grant, Limits, Sequence, Step

PAD_TOKEN = 0


class StepWriter:
    """Gives a request a handle on the device for as long as it keeps the same blocks there."""

    def __init__(self, limits: Limits, outputs: Mapping[Sequence, Output]) -> None:
        self._limits = limits
        self._outputs = outputs
        self._handles: dict[Sequence, int] = {}
        # The table that the device has a copy of. The core starts a new one when it frees one.
        self._tables: dict[Sequence, Blocks] = {}
        self._free_handles: list[int] = []

    def write(self, step: Step, in_lockstep: dict[Sequence, int]) -> StepInput:
        """`in_lockstep` has the position of each request that decodes without a grant."""
        step_input = StepInput(step.copies)
        if in_lockstep:
            step_input.decodes = self._decodes(in_lockstep, step_input.changes)
        for sequence, grant in step.grants.items():
            step_input.rows.append(self._row(sequence, grant, step_input.changes))
            if self._limits.draft_tokens:
                history = self._outputs[sequence].token_ids
                step_input.draftables.append(Draftable(history, grant.drafts))
        return step_input

    def _decodes(self, in_lockstep: dict[Sequence, int], changes: Changes) -> Decodes:
        sequences = list(in_lockstep)
        handles = np.fromiter(map(self._handles.__getitem__, sequences), np.int32, len(sequences))
        positions = np.fromiter(in_lockstep.values(), np.int32, len(sequences))
        indexes, offsets = np.divmod(positions, self._limits.block_size)
        (starting_a_block,) = np.nonzero(offsets == 0)
        for at in starting_a_block.tolist():
            sequence = sequences[at]
            index = indexes.item(at)
            changes.set_blocks(self._handles[sequence], [sequence.blocks[index]], index)
        return Decodes(handles, positions)

    def _row(self, sequence: Sequence, grant: Grant, changes: Changes) -> Row:
        blocks_for = self._limits.blocks_for
        first_unsent = blocks_for(grant.start)
        if self._tables.get(sequence) is not grant.blocks:
            self._take_handle(sequence, changes)
            first_unsent = 0
        handle = self._handles[sequence]
        end = grant.start + grant.tokens
        last = blocks_for(end + grant.drafts + grant.padding)
        if first_unsent < last:
            changes.set_blocks(handle, grant.blocks[first_unsent:last], first_unsent)

        if grant.from_placeholder:
            token_ids = [LAST_SAMPLED]
        else:
            token_ids = self._outputs[sequence].token_ids[grant.start : end]
        if grant.padding:
            # It goes after the real tokens, where causal attention keeps it from touching them.
            token_ids += [PAD_TOKEN] * grant.padding
        logits = range(grant.tokens - 1, grant.tokens) if grant.samples else range(0)
        return Row(token_ids, grant.start, handle, logits)

    def _take_handle(self, sequence: Sequence, changes: Changes) -> None:
        if not self._free_handles:
            self._reclaim_handles()
        if sequence not in self._handles:
            unused = FIRST_HANDLE + len(self._handles)
            self._handles[sequence] = self._free_handles.pop() if self._free_handles else unused
        self._tables[sequence] = sequence.blocks
        job = sequence.job
        may_end_from = job.prompt_tokens + job.min_tokens - 1
        changes.newcomers.append(Newcomer(self._handles[sequence], job.sampling, may_end_from))

    def _reclaim_handles(self) -> None:
        """A step in flight may still use one, but the device runs that before any later change."""
        gone = [each for each, table in self._tables.items() if each.blocks is not table]
        for sequence in gone:
            del self._tables[sequence]
            self._free_handles.append(self._handles.pop(sequence))
