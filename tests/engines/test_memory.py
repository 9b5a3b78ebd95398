"""The pool in host memory takes what was checked."""

import pytest
import torch

from engines.executor import memory
from research import InputError
from tests.engines.support import GPU

MIB = 1 << 20


def test_a_pinned_pool_is_checked_at_the_next_power_of_two(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 3 * MIB)
    shape = (2 * MIB + 1,)
    assert memory.host_pool("the pool", shape, torch.uint8, pinned=False).shape == shape
    with pytest.raises(InputError, match="the pool, pinned and so rounded up to a power of two"):
        memory.host_pool("the pool", shape, torch.uint8, pinned=True)


@pytest.mark.skipif(not GPU, reason="pinned memory needs a CUDA device")
@pytest.mark.parametrize("size_bytes", [128 * MIB, 128 * MIB + 2])
def test_a_pinned_pool_takes_what_was_checked(monkeypatch, size_bytes):
    checked = []
    monkeypatch.setattr(memory, "require_memory", lambda what, size, device: checked.append(size))
    torch.cuda.init()
    before = torch.cuda.host_memory_stats()["active_bytes.allocated"]
    pool = memory.host_pool("the pool", (size_bytes // 2,), torch.bfloat16, pinned=True)
    taken = torch.cuda.host_memory_stats()["active_bytes.allocated"] - before
    assert pool.is_pinned()
    assert checked == [taken]
