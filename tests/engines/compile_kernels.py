"""Compiles every launch that the GPU path makes, with no GPU: `python -m tests.engines.compile_kernels 90`."""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from engines.executor.batch import Batch, Row
from engines.executor.kv_cache import KVCache
from engines.kernels.gpu import TritonKernels
from engines.kernels.reference import Norm
from research.models.shape import ModelShape

SHARED_BYTES = 99 * 1024  # what the smallest GPUs from sm_80 on offer
TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
}
problems = []


def compile_launch(kernel, grid, *args, num_warps=4, num_stages=3, **constants):
    signature = {
        name: TYPES[arg.dtype] if torch.is_tensor(arg) else "fp32"
        for name, arg in zip(kernel.arg_names, args, strict=False)
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, arg in enumerate(args)
        if torch.is_tensor(arg)
    }
    source = ASTSource(
        kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    built = triton.compile(
        source,
        GPUTarget("cuda", int(sys.argv[1]), 32),
        {"num_warps": num_warps, "num_stages": num_stages},
    )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    line = (
        f"{kernel.__name__} {args[0].dtype} {constants}: "
        + f"{registers=} {stack=} {built.metadata.shared=}"
    )
    print(line)
    if stack or built.metadata.shared > SHARED_BYTES:
        problems.append(line)


for family, heads, kv_heads, head_dim, dtype in [
    ("llama", 32, 8, 128, torch.bfloat16),
    ("qwen3", 64, 8, 128, torch.float16),
    ("llama", 9, 3, 64, torch.bfloat16),
    ("llama", 9, 3, 64, torch.float32),
]:
    hidden = heads * head_dim
    shape = ModelShape(
        family=family,
        layers=1,
        hidden=hidden,
        mlp=4 * hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=9,
        context_tokens=99,
    )
    with patch(
        "torch.cuda.get_device_properties", return_value=SimpleNamespace(multi_processor_count=132)
    ):
        kernels = TritonKernels(shape, 16, torch.device("cuda"), dtype)
    kernels.device, kernels.launch = torch.device("cpu"), compile_launch
    x, norm = torch.empty(1, hidden, dtype=dtype), Norm(torch.empty(hidden, dtype=dtype), 1e-6)
    kernels.add_norm(x, x, norm)
    kernels.silu_gate(x)
    cache = KVCache(kernels, 2, 0).layers[0]
    for counts in (
        [1, 20],
        [1] * 100,
    ):  # split decodes with a chunk, then enough decodes to need no split
        inputs = kernels.load(
            Batch.pack([Row([0] * count, 0, [0, 1], range(0)) for count in counts], 16)
        )
        qkv = torch.empty(sum(counts), (heads + 2 * kv_heads) * head_dim, dtype=dtype)
        kernels.attention(qkv, cache, inputs)
    kernels.rotate_and_store(
        qkv, cache, inputs, torch.empty(99, head_dim), (norm, norm) if shape.qk_norm else None
    )
sys.exit("\n".join(problems) or 0)
