"""Checks the engine's logits against transformers' in float32, which are taken as the truth.

Rounding in 16 bits adds up over the layers, by an amount that depends on the model. So no fixed
bound will do there, and the engine is held to transformers' own error in the same format.
"""

import gc
import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from engines.executor.kv_cache import PoolSizes
from engines.executor.paged_model import PagedModel
from engines.kernels.batch import Row
from engines.models.checkpoint import Checkpoint
from engines.settings import EngineSettings
from experiments.benchmarks.peers import transformers_model
from research.errors import HeadwayError, InputError

# One prompt's tokens share much of their rounding, so a steady comparison needs many prompts.
LENGTHS = (700, *range(40, 55))
CHUNK_TOKENS = 16
DECODES = 16
# The tokens of each request that each kind of pass computes. Each kind is judged alone, so that a
# fault in one is not averaged away.
PASSES = {
    "first chunks": slice(None, -CHUNK_TOKENS - DECODES),
    "later chunks": slice(-CHUNK_TOKENS - DECODES, -DECODES),
    "decodes": slice(-DECODES, None),
}

MAX_FLOAT32_ERROR = 1e-3
# Two right implementations round differently. docs/performance.md has the measured spread.
MAX_TYPICAL_RATIO = 1.1
MAX_WORST_RATIO = 3.0


@dataclass(frozen=True)
class Errors:
    """A token's error is the norm of its logits' difference from the truth, over the truth's."""

    typical: dict[str, float]  # the geometric mean, for each kind of pass
    worst: float

    @classmethod
    def of(cls, logits: list[Tensor], truth: list[Tensor]) -> "Errors":
        by_request = [
            (got - want).norm(dim=1) / want.norm(dim=1)
            for got, want in zip(logits, truth, strict=True)
        ]
        typical = {}
        for kind, tokens in PASSES.items():
            errors = torch.cat([request[tokens] for request in by_request])
            # Trained models have a few tokens with a hundred times the error, which sway a mean.
            typical[kind] = float(errors.log().mean().exp())
        return cls(typical, worst=float(torch.cat(by_request).max()))

    def __str__(self) -> str:
        by_kind = ", ".join(f"{error:.1e} in {kind}" for kind, error in self.typical.items())
        return f"{by_kind}, {self.worst:.1e} at worst"


@dataclass(frozen=True)
class Precision:
    ours: Errors
    transformers: Errors | None  # in the engine's 16-bit format; None in float32

    def require_right(self) -> None:
        """Raises a `HeadwayError` if the engine errs by more than rounding explains."""
        if self.transformers is None:
            _require("at worst", self.ours.worst, MAX_FLOAT32_ERROR)
            return
        for kind, error in self.ours.typical.items():
            _require(f"in {kind}", error, MAX_TYPICAL_RATIO * self.transformers.typical[kind])
        _require("at worst", self.ours.worst, MAX_WORST_RATIO * self.transformers.worst)


@torch.no_grad()
def measure_precision(
    checkpoint: Checkpoint, settings: EngineSettings, block_size: int, seed: int
) -> Precision:
    """Runs random tokens through each model. Only one is loaded at a time, so that they fit."""
    model = PagedModel(checkpoint, settings, block_size)
    if model.shape.context_tokens < min(LENGTHS):
        raise InputError(f"the benchmark needs a model with a context of {min(LENGTHS)} or more")
    device = model.kernels.device
    dtype = model.kernels.dtype
    generator = torch.Generator().manual_seed(seed)
    lengths = [min(length, model.shape.context_tokens) for length in LENGTHS]
    requests = [torch.randint(model.shape.vocab, (n,), generator=generator) for n in lengths]
    ours = _engine_logits(model, requests)
    del model

    truth = _transformers_logits(checkpoint, requests, device, torch.float32)
    if dtype == torch.float32:
        return Precision(Errors.of(ours, truth), None)
    theirs = _transformers_logits(checkpoint, requests, device, dtype)
    return Precision(Errors.of(ours, truth), Errors.of(theirs, truth))


def _engine_logits(model: PagedModel, requests: list[Tensor]) -> list[Tensor]:
    """Every step has all the requests, whose blocks are interleaved and run backwards."""
    count = len(requests)
    blocks = count * math.ceil(max(map(len, requests)) / model.kernels.block_size)
    model.allocate(PoolSizes(blocks))
    tables = [list(range(blocks - 1 - index, -1, -count)) for index in range(count)]
    handles = model.requests.hold(tables)
    tokens_left = [max(LENGTHS), CHUNK_TOKENS + DECODES, *range(DECODES, -1, -1)]

    pieces: list[list[Tensor]] = [[] for _ in requests]
    for before, after in pairwise(tokens_left):
        rows = []
        for request, handle in zip(requests, handles, strict=True):
            start = max(len(request) - before, 0)
            token_ids = request[start : len(request) - after].tolist()
            rows.append(Row(token_ids, start, handle, logits=range(len(token_ids))))
        logits = model.logits(rows).to("cpu", torch.float32, copy=True)
        sizes = [len(row.token_ids) for row in rows]
        for own, piece in zip(pieces, logits.split(sizes), strict=True):
            own.append(piece)
    return [torch.cat(own) for own in pieces]


def _transformers_logits(
    checkpoint: Checkpoint, requests: list[Tensor], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    gc.collect()  # frees the model before
    model = transformers_model(checkpoint, device, dtype)
    return [model(request[None].to(device)).logits[0].float().cpu() for request in requests]


def _require(where: str, error: float, limit: float) -> None:
    if math.isnan(error) or error > limit:
        raise HeadwayError(
            f"the engine's logits differ from transformers' in float32 by {error:.1e} {where}, "
            f"and rounding explains at most {limit:.1e}: its kernels are wrong here"
        )
