"""Lets a test see the Triton sampler's noise."""

import triton
import triton.language as tl

from engines.kernels.gpu.sampling import _gumbel_noise


@triton.jit
def noise_of(keys, out, BLOCK: tl.constexpr):
    tokens = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + tokens, _gumbel_noise(tl.load(keys), tokens))
