"""Compiles every launch that the GPU path makes, with no GPU.

For sm_90, run `python -m tests.engines.compile_kernels 90`.
"""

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

from engines.executor.kv_cache import KVCache, PoolSizes
from engines.kernels.gpu import TritonKernels
from engines.kernels.reference import HeadNorms, Norm
from engines.kernels.sampling import Draws
from engines.shape import DenseShape
from tests.engines.support import inputs_of

# For one program: on the smallest GPUs from sm_80 on and on an A100, and on an H100.
SHARED_BYTES = {80: (99 * 1024, 163 * 1024), 90: (227 * 1024,)}
BLOCK_SIZE = 16
POINTER_TYPES = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int32: "*i32",
    torch.int64: "*i64",
}
MODELS = [  # family, heads, KV heads, head size, dtype
    ("llama", 32, 8, 128, torch.bfloat16),
    ("qwen3", 64, 8, 128, torch.float16),
    ("llama", 9, 3, 64, torch.bfloat16),
    ("llama", 9, 3, 64, torch.float32),
]


class Compiler:
    """Its `launch` compiles a kernel instead of running it, and notes one that does not fit."""

    def __init__(self, architecture, shared_bytes):
        self.shared_bytes = shared_bytes
        self.target = GPUTarget("cuda", architecture, warp_size=32)
        self.problems = []

    def launch(self, kernel, grid, *args, num_warps=4, num_stages=3, maxnreg=None, **constants):
        signature = {}
        aligned = {}
        for index, arg in enumerate(args):
            name = kernel.arg_names[index]
            if torch.is_tensor(arg):
                signature[name] = POINTER_TYPES[arg.dtype]
                aligned[index,] = [["tt.divisibility", 16]]
            else:
                signature[name] = "fp32"
        signature |= dict.fromkeys(constants, "constexpr")
        source = ASTSource(kernel, signature, constants, aligned)
        options = {"num_warps": num_warps, "num_stages": num_stages, "maxnreg": maxnreg}
        built = triton.compile(source, self.target, options | {"enable_fp_fusion": True})

        registers, stack = registers_and_stack(built)
        shared = built.metadata.shared
        line = f"{kernel.__name__} {args[0].dtype} {constants}: {registers=} {stack=} {shared=}"
        print(line)
        if stack or shared > self.shared_bytes:
            self.problems.append(line)


def registers_and_stack(built):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def launch_everything(compiler, family, heads, kv_heads, head_dim, dtype):
    hidden = heads * head_dim
    shape = DenseShape(
        qk_norm=family == "qwen3",
        layers=1,
        hidden=hidden,
        mlp=4 * hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=9,
        context_tokens=99,
    )
    gpu = SimpleNamespace(
        multi_processor_count=132, shared_memory_per_block_optin=compiler.shared_bytes
    )
    with patch("torch.cuda.get_device_properties", return_value=gpu):
        kernels = TritonKernels(shape, BLOCK_SIZE, torch.device("cuda"), dtype)
    kernels.device = torch.device("cpu")
    kernels.launch = compiler.launch

    x = torch.empty(1, hidden, dtype=dtype)
    norm = Norm(torch.empty(hidden, dtype=dtype), 1e-6)
    kernels.add_norm(x, x, norm)
    kernels.silu_gate(x)

    (cache,) = KVCache(kernels, PoolSizes(2)).layers
    split_decode_and_chunk = [1, 20]
    too_many_decodes_to_split = [1] * 100
    for counts in (split_decode_and_chunk, too_many_decodes_to_split):
        inputs = inputs_of(kernels, counts, [0] * len(counts), [[0, 1]] * len(counts))
        qkv = torch.empty(sum(counts), (heads + 2 * kv_heads) * head_dim, dtype=dtype)
        kernels.attention(qkv, cache, inputs)
    head_norms = HeadNorms(norm, norm) if shape.qk_norm else None
    kernels.rotate_and_store(qkv, cache, inputs, torch.empty(99, head_dim), head_norms)

    draws = Draws(torch.empty(1, 3), torch.empty(1, dtype=torch.int64), inputs.positions)
    for vocab in (128_256, 50_257):
        kernels.sample(torch.empty(1, vocab, dtype=dtype), draws)


if __name__ == "__main__":
    architecture = int(sys.argv[1])
    for shared_bytes in SHARED_BYTES[architecture]:
        compiler = Compiler(architecture, shared_bytes)
        for model in MODELS:
            launch_everything(compiler, *model)
        if compiler.problems:
            sys.exit("\n".join(compiler.problems))
