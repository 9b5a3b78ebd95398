"""vLLM's CPU worker, with attention in torch, since its wheel has no kernels for a CPU."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import _cpu_ops as ops
from vllm.v1.worker.cpu_worker import CPUWorker


def store(keys, values, key_cache, value_cache, slots, *_, **__):
    """Each cache is indexed by block, head, slot in the block, and dimension."""
    block_size = key_cache.shape[2]
    rows = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[rows] // block_size, slots[rows] % block_size
    key_cache[blocks, :, offsets] = keys[rows]
    value_cache[blocks, :, offsets] = values[rows]


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest):
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        start, end = starts[row : row + 2]
        table = block_table[row].long()
        keys = key_cache[table].transpose(0, 1).flatten(1, 2)[:, :length]
        values = value_cache[table].transpose(0, 1).flatten(1, 2)[:, :length]
        positions = torch.arange(length)
        visible = positions <= positions[length - (end - start) :, None]
        queries = query[start:end].transpose(0, 1)
        output[start:end] = scaled_dot_product_attention(
            queries, keys, values, visible, scale=rest["scale"], enable_gqa=True
        ).transpose(0, 1)


class Worker(CPUWorker):
    def __init__(self, **arguments):
        ops.cpu_attn_reshape_and_cache = store
        ops.cpu_attention_with_kv_cache = attend
        ops.cpu_attn_get_scheduler_metadata = lambda **_: None
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        super().__init__(**arguments)
