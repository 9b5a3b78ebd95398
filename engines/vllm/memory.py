"""vLLM's KV cache, as the core's planner sees it.

vLLM allocates only once the whole step is planned. Until then, what the planner takes is held in
escrow, and what it finds in the prefix cache is pinned.
"""

import math
import time
from collections import Counter
from collections.abc import Collection, Mapping
from copy import copy
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import Request, RequestStatus

from engines.vllm.escrow import Escrow
from research.core import NO_HIT, CacheHit, Copy, Limits, Sequence, Step, no_blocks


def limits_of(vllm: Any) -> Limits:
    """What vLLM's scheduler has, in blocks that span all of the model's groups of layers."""
    sizes = _block_sizes(vllm)
    block_size = math.gcd(*sizes)
    slots = (vllm.kv_cache_manager.block_pool.num_gpu_blocks - 1) * _slots_per_block(sizes)
    # Windows and states take less than that, and vLLM has checked that a whole context fits.
    blocks = max(int(slots // block_size), math.ceil(vllm.max_model_len / block_size))
    return Limits(
        blocks=blocks,
        block_size=block_size,
        context_tokens=vllm.max_model_len,
        draft_tokens=vllm.num_spec_tokens,
    )


def _block_sizes(vllm: Any) -> list[int]:
    return [group.block_size for group in vllm.kv_cache_manager.coordinator.single_type_managers]


def _slots_per_block(sizes: list[int]) -> float:
    return sizes[0] / sum(sizes[0] / size for size in sizes)


class _Found(NamedTuple):
    """What a `CacheHit` of this memory has found."""

    blocks: Any  # vLLM's, in each group
    tokens: int  # in those
    writers: list[Sequence]  # of each block after those, which the step being planned will write


class VllmMemory:
    """Implements the core's `Memory`, which documents it."""

    def __init__(self, limits: Limits, vllm: Any, requests: Mapping[Sequence, Request]) -> None:
        self.limits = limits
        self.copies: list[Copy] = []  # vLLM makes any of its own
        self._vllm = vllm
        self._requests = requests
        manager = vllm.kv_cache_manager
        self._blocks = manager.block_pool
        self._coordinator = manager.coordinator
        self._groups = manager.coordinator.single_type_managers
        self.pool = Escrow(manager.block_pool, _slots_per_block(_block_sizes(vllm)))
        # A lookup through this twin is not counted in vLLM's hit rate.
        self._lookups = copy(manager)
        self._lookups.log_stats = False
        self._lookups.enable_kv_cache_events = False
        self._nothing = _Found(manager.empty_kv_cache_blocks.blocks, 0, [])
        self._shares_in_step = len(self._groups) == 1 and manager.enable_caching

        self._holders: dict[str, Sequence] = {}  # all who have a table, by id
        self._owed: dict[Sequence, int] = {}  # the blocks in escrow for each

        # These describe the step being planned.
        self.joining: dict[Sequence, _Found] = {}  # admitted, and still in vLLM's queue
        self._writers: dict[Any, Sequence] = {}  # of the blocks that it will fill, by hash

    # Questions

    @property
    def free_tokens(self) -> int:
        return self.pool.free

    def next_block_bytes(self, sequence: Sequence) -> int:
        return self.limits.block_bytes

    def cached_prefix(self, sequence: Sequence, before: Step | None = None) -> CacheHit:
        if sequence.blocks:
            return NO_HIT
        request = self._requests[sequence]
        blocks, tokens, *_ = self._lookups.get_computed_blocks(request)
        writers = []
        block_size = self.limits.block_size
        may_hit = not request.sampling_params.skip_reading_prefix_cache
        if self._writers and before is None and may_hit:
            most = (sequence.known - 1) // block_size  # its last token must run, to yield the next
            rest = islice(request.block_hashes, tokens // block_size, most)
            writers = [self._writers[key] for key in takewhile(self._writers.__contains__, rest)]
        found = _Found(blocks.blocks, tokens, writers)
        return CacheHit(tokens + len(writers) * block_size, found=found)

    def fits(
        self,
        sequence: Sequence,
        slots: int,
        prefix: CacheHit,
        without: Collection[Sequence] = (),
        spare_slots: float = 0,
    ) -> bool:
        if not sequence.blocks and not self._vllm_has_a_seat(sequence, without):
            return False
        found = self._found(prefix)
        needed = max(spare_slots, 0) / self.pool.slots_per_block
        needed += self._missing(sequence, slots, found) - self._promised_to(sequence)
        if self._holders:
            needed += self._vllm.kv_cache_manager.watermark_blocks
        if needed <= self.pool.free_blocks:
            return True
        released = Counter(chain.from_iterable(map(self._table, without)))
        freed = {id for id, count in released.items() if self._blocks.blocks[id].ref_cnt == count}
        # A hit on one of those saves nothing, since it would have been free.
        freed.difference_update(block.block_id for block in chain(*found.blocks))
        return needed <= self.pool.free_blocks + len(freed) + sum(map(self._promised_to, without))

    def sharing_writes(self, step: Step) -> Collection[Sequence]:
        sharing = set()
        for sequence, found in self.joining.items():
            if found.writers:
                sharing.update([sequence, *found.writers])
        return sharing

    # Taking

    def attach(self, sequence: Sequence, slots: int, prefix: CacheHit) -> None:
        if not sequence.blocks:
            found = self.joining[sequence] = self._found(prefix)
            self._blocks.touch(list(chain(*found.blocks)))
            self._holders[sequence.job.id] = sequence
            sequence.computed = prefix.tokens
        elif sequence not in self.joining:
            # It was paused. vLLM serves and frees its requests in this order, as the core does.
            request = self._requests[sequence]
            self._vllm.running.remove(request)
            self._vllm.running.append(request)
        self._grow(sequence, slots)

    def claim(self, sequence: Sequence, slots: int) -> bool:
        if self._table_length(slots) <= len(sequence.blocks):
            return True
        if self._missing(sequence, slots) - self._promised_to(sequence) > self.pool.free_blocks:
            return False
        self._grow(sequence, slots)
        return True

    def publish(self, sequence: Sequence, tokens: int) -> None:
        if self._shares_in_step:
            block_size = self.limits.block_size
            hashes = self._requests[sequence].block_hashes
            for key in hashes[sequence.computed // block_size : tokens // block_size]:
                self._writers.setdefault(key, sequence)

    # Giving back

    def retract(self, sequence: Sequence) -> None:
        self._writers = {key: who for key, who in self._writers.items() if who is not sequence}

    def slide(self, sequence: Sequence) -> None:
        """vLLM slides its windows itself."""

    def trim(self, sequence: Sequence, slots: int) -> None:
        """vLLM keeps the slots of rejected drafts."""

    def swap_out(self, sequence: Sequence) -> bool:
        return False

    def evict(self, sequence: Sequence, cacheable: int) -> None:
        request = self._requests[sequence]
        if request.status == RequestStatus.RUNNING:
            self._owed[sequence] = self._promised_to(sequence)
            self._vllm.running.remove(request)
            self._vllm._preempt_request(request, time.monotonic())
        self.release(sequence)

    def release(self, sequence: Sequence) -> None:
        self._unpin(self.joining.pop(sequence, self._nothing))
        self.pool.cancel(self._owed.pop(sequence, 0))
        if self._holders.get(sequence.job.id) is sequence:
            del self._holders[sequence.job.id]
        sequence.blocks = no_blocks()

    def close(self) -> None:
        for sequence in list(self.joining):
            self.release(sequence)
        self.pool.cancel(self.pool.promised)

    # Around vLLM's own `schedule`

    def hand_over(self, step: Step, decodes: int) -> None:
        """Frees as much of the escrow as the step could take, with `decodes` beside its grants."""
        slots = sum(grant.tokens for grant in step.grants.values())
        slots += (len(step.grants) + decodes) * 2 * self.limits.block_size
        self.pool.give_back(math.ceil(slots / self.pool.slots_per_block))

    def take_stock(self, scheduled: Mapping[str, int]) -> None:
        """Keeps in escrow only what vLLM has not allocated: reservations, and skipped grants."""
        for found in self.joining.values():
            self._unpin(found)
        self.joining.clear()
        self._writers.clear()
        skipped = [self._holders[id] for id in self._holders.keys() - scheduled.keys()]
        running = [each for each in [*self._owed, *skipped] if each.ended_ns is None]
        owed = {sequence: self._promised_to(sequence) for sequence in running}
        self._owed = {sequence: blocks for sequence, blocks in owed.items() if blocks}
        self.pool.promise(sum(self._owed.values()) - self.pool.promised)

    # Counting

    def _grow(self, sequence: Sequence, slots: int) -> None:
        before = self._promised_to(sequence)
        sequence.blocks += self.pool.collect(self._table_length(slots) - len(sequence.blocks))
        self._owed[sequence] = self._promised_to(sequence)
        self.pool.promise(self._owed[sequence] - before)

    def _table_length(self, slots: int) -> int:
        return self.limits.blocks_for(slots + self._vllm.num_lookahead_tokens)

    def _promised_to(self, sequence: Sequence) -> int:
        """The blocks of its table that vLLM has yet to allocate."""
        if not sequence.blocks:
            return 0
        slots = len(sequence.blocks) * self.limits.block_size - self._vllm.num_lookahead_tokens
        return self._missing(sequence, slots)

    def _missing(self, sequence: Sequence, slots: int, found: _Found | None = None) -> int:
        """How many free blocks it would take vLLM to give a request `slots`."""
        request = self._requests[sequence]
        found = self.joining.get(sequence) or found or self._nothing
        slots = min(slots + self._vllm.num_lookahead_tokens, self._vllm.max_model_len)
        computed = request.num_computed_tokens + found.tokens
        blocks: int = self._coordinator.get_num_blocks_to_allocate(
            request_id=request.request_id,
            num_tokens=slots,
            new_computed_blocks=found.blocks,
            num_encoder_tokens=0,
            total_computed_tokens=computed,
            num_local_computed_tokens=computed,
            num_tokens_main_model=slots,
            apply_admission_cap=True,
        )
        if request.status == RequestStatus.RUNNING:
            # That answer keeps room in a window for a whole chunk, which a decode never takes.
            blocks = min(blocks, sum(_growth(group, request, slots) for group in self._groups))
        return max(blocks - len(found.writers), 0)

    def _vllm_has_a_seat(self, sequence: Sequence, without: Collection[Sequence]) -> bool:
        """Paused requests keep their seats in vLLM, and only so many adapters can run at once."""
        vllm = self._vllm
        if vllm.pause_state != PauseState.UNPAUSED:
            return False
        if len(vllm.running) + len(self.joining) - len(without) >= seats_of(vllm):
            return False
        adapter = self._requests[sequence].lora_request
        if adapter is None:
            return True
        seated = [*vllm.running, *(self._requests[each] for each in self.joining)]
        leaving = {self._requests[each] for each in without}
        others = {each.lora_request for each in seated if each not in leaving} - {None, adapter}
        return bool(len(others) < vllm.lora_config.max_loras)

    def _table(self, sequence: Sequence) -> list[int]:
        """The numbers of the blocks that it holds or has pinned."""
        groups = self._coordinator.get_blocks(sequence.job.id)
        pinned = self.joining.get(sequence, self._nothing).blocks
        return [block.block_id for block in chain(*groups, *pinned) if not block.is_null]

    def _unpin(self, found: _Found) -> None:
        for group in found.blocks:
            self._blocks.free_blocks([block for block in reversed(group) if not block.is_null])

    def _found(self, prefix: CacheHit) -> _Found:
        return prefix.found or self._nothing


def seats_of(vllm: Any) -> int:
    """How many requests vLLM lets run at once. Some versions can set that below --max-num-seqs."""
    return int(getattr(vllm, "max_num_active_reqs", vllm.max_num_running_reqs))


def _growth(group: Any, request: Request, slots: int) -> int:
    table = group.req_to_blocks[request.request_id]
    return max(math.ceil(slots / int(group.block_size)) - len(table), 0)
