"""Does one step for real: the swaps, one forward pass and the sampling. Everything here runs on the model's thread."""

import time
from collections.abc import Mapping
from typing import Literal

import torch

from engines.batch import Row
from engines.checkpoint import Checkpoint
from engines.network import Network, free_bytes
from engines.sampler import sample
from engines.settings import EngineSettings
from engines.speculation import Drafter, Guess, ModelDrafter, NgramDrafter
from research.core.sequence import Sequence
from research.core.step import Copy, Step
from research.errors import InputError
from research.job import Sampling

GPU_WORKSPACE_SHARE = 0.05  # for activations, logits and graphs
HOST_POOL_BYTES = 4 << 30  # a default pool in host memory: the KV cache on a CPU, and the swap space
PAD_TOKEN = 0


class Runner:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        block_size: int,
        draft: Checkpoint | Literal["ngram"] | None = None,
    ) -> None:
        self.settings = settings
        self.model_s = 0.0  # spent in forward passes and sampling, so far
        self.network = Network(checkpoint, settings, block_size)
        self.networks = [self.network]
        self._drafter: Drafter | None = NgramDrafter() if draft == "ngram" else None
        if isinstance(draft, Checkpoint):
            if draft.config.get("vocab_size") != self.network.shape.vocab:
                raise InputError(
                    f"the draft model {draft.path} does not have the model's vocabulary of {self.network.shape.vocab}"
                )
            self.networks.append(Network(draft, settings, block_size))
            self._drafter = ModelDrafter(self.networks[1])

    def allocate(self, blocks: int | None, swap_blocks: int | None) -> tuple[int, int]:
        """Makes the pools, sizing from free memory one that is None, and warms the kernels up. Returns the sizes."""
        device, block_bytes = self.network.kernels.device, sum(network.block_bytes for network in self.networks)
        host_blocks = min(HOST_POOL_BYTES, free_bytes(torch.device("cpu")) // 3) // block_bytes
        if blocks is None and device.type == "cuda":
            kept_back = torch.cuda.mem_get_info(device)[1] * (
                1 - self.settings.memory_utilization + GPU_WORKSPACE_SHARE
            )
            blocks = int(free_bytes(device) - kept_back) // block_bytes
        blocks = host_blocks if blocks is None else blocks
        if blocks < 1:
            raise InputError(f"the model's weights leave no memory on {device} for the KV cache")
        swap_blocks = min(blocks, host_blocks) if swap_blocks is None else swap_blocks
        for network in self.networks:
            network.allocate(blocks, swap_blocks)
            self._warm_up(network, blocks, swap_blocks)
        return blocks, swap_blocks

    def run(self, step: Step, known: Mapping[Sequence, list[int]]) -> dict[Sequence, list[int]]:
        """The new tokens of each row that samples. `known` has every request's prompt and output so far."""
        for copy in step.copies:
            for network in self.networks:
                network.cache.copy(copy)
        drafts = self._draft(step, known)
        rows, choices, sampled = step_rows(step, known, drafts)
        began = time.perf_counter()
        chosen = iter(sample(self.network.logits(rows), choices) if rows else ())
        if not choices and self.network.kernels.device.type == "cuda":
            torch.cuda.synchronize()  # nothing was fetched, and a step has not ended until the device has done it
        self.model_s += time.perf_counter() - began

        new = {}
        for sequence in sampled:
            new[sequence] = tokens = [next(chosen)]
            accepting = True
            for draft in drafts.get(sequence, ()):
                following = next(chosen)
                if accepting := accepting and draft == tokens[-1]:
                    tokens.append(following)
        return new

    def _draft(self, step: Step, known: Mapping[Sequence, list[int]]) -> dict[Sequence, list[int]]:
        if self._drafter is None:
            return {}
        guesses = {
            sequence: Guess(
                known[sequence],
                grant.start,
                grant.start + grant.tokens,
                sequence.blocks,
                sequence.job.sampling,
                grant.drafts,
                [],
            )
            for sequence, grant in step.grants.items()
        }
        self._drafter.propose(list(guesses.values()))
        return {sequence: guess.drafts for sequence, guess in guesses.items()}

    @staticmethod
    def _warm_up(network: Network, blocks: int, swap_blocks: int) -> None:
        """Compiles every kernel, so that no step's time includes that."""
        block_size = network.kernels.block_size
        tokens = min(40, blocks * block_size, network.shape.context_limit[0])
        table = list(range(-(-tokens // block_size)))
        for count in (tokens, 1):
            logits = network.logits([Row([PAD_TOKEN] * count, 0, table, range(count - 1, count))])
            sample(logits, [(Sampling(temperature=1.0, top_k=2), 0)])
        for to_host in (True, False) if swap_blocks else ():
            network.cache.copy(Copy(to_host, [0], [0]))


def step_rows(
    step: Step, known: Mapping[Sequence, list[int]], drafts: Mapping[Sequence, list[int]]
) -> tuple[list[Row], list[tuple[Sampling, int]], list[Sequence]]:
    """The rows of the forward pass, how to sample each of its logits, and the requests that get tokens."""
    rows, choices, sampled = [], [], []
    for sequence, grant in step.grants.items():
        end = grant.start + grant.tokens
        token_ids = known[sequence][grant.start : end]
        if grant.drafts:
            token_ids += drafts[sequence]
            grant.drafts = len(drafts[sequence])
        logits = range(grant.tokens - 1, len(token_ids)) if grant.samples else range(0)
        if grant.samples:
            sampled.append(sequence)
            for position in range(end, end + len(logits)):
                choices.append((sequence.job.sampling, position))
        if grant.padding:  # after the real tokens, where causal attention keeps it from touching them
            token_ids += [PAD_TOKEN] * grant.padding
        rows.append(Row(token_ids, grant.start, sequence.blocks, logits))
    return rows, choices, sampled
