"""Does one step for real: the swaps, one forward pass and the sampling. Everything here runs on the model's thread."""

import time
from typing import Literal

import torch

from engines.executor.batch import Row
from engines.executor.drafts import Drafter, Guess, ModelDrafter, NgramDrafter
from engines.executor.memory import free_bytes
from engines.executor.paged_model import PagedModel
from engines.executor.sampler import sample
from engines.executor.work import Work, Yield
from engines.models.checkpoint import Checkpoint
from engines.settings import EngineSettings
from research.core.step import Copy
from research.errors import InputError
from research.workloads.job import Sampling

GPU_WORKSPACE_SHARE = 0.05  # for activations, logits and graphs
HOST_POOL_BYTES = (
    4 << 30
)  # a default pool in host memory: the KV cache on a CPU, and the swap space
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
        self.model = PagedModel(checkpoint, settings, block_size)
        self.models = [self.model]
        self._drafter: Drafter | None = NgramDrafter() if draft == "ngram" else None
        if isinstance(draft, Checkpoint):
            if draft.config.get("vocab_size") != self.model.shape.vocab:
                raise InputError(
                    f"the draft model {draft.path} does not have the model's vocabulary of {self.model.shape.vocab}"
                )
            self.models.append(PagedModel(draft, settings, block_size))
            self._drafter = ModelDrafter(self.models[1])

    def allocate(self, blocks: int | None, swap_blocks: int | None) -> tuple[int, int]:
        """Makes the pools, sizing from free memory one that is None, and warms the kernels up. Returns the sizes."""
        device, block_bytes = (
            self.model.kernels.device,
            sum(model.block_bytes for model in self.models),
        )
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
        for model in self.models:
            model.allocate(blocks, swap_blocks)
            self._warm_up(model, blocks, swap_blocks)
        return blocks, swap_blocks

    def run(self, copies: list[Copy], works: list[Work]) -> list[Yield]:
        for copy in copies:
            for model in self.models:
                model.cache.copy(copy)
        drafts = self._draft(works)
        rows, choices = step_rows(works, drafts)
        began = time.perf_counter()
        chosen = sample(self.model.logits(rows), choices) if rows else []
        if not choices and self.model.kernels.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # nothing was fetched, and the step ends when the device is done
        self.model_s += time.perf_counter() - began

        yields, first = [], 0
        for row, guessed in zip(rows, drafts, strict=True):
            tokens, accepted = chosen[first : first + len(row.logits)], 0
            while accepted < len(guessed) and guessed[accepted] == tokens[accepted]:
                accepted += 1
            yields.append((tokens[: accepted + 1], len(guessed)))
            first += len(tokens)
        return yields

    def _draft(self, works: list[Work]) -> list[list[int]]:
        if self._drafter is None:
            return [[]] * len(works)
        guesses = [
            Guess(
                work.known,
                work.start,
                work.start + len(work.token_ids),
                work.blocks,
                work.sampling,
                work.drafts,
                [],
            )
            for work in works
        ]
        self._drafter.propose(guesses)
        return [guess.drafts for guess in guesses]

    @staticmethod
    def _warm_up(model: PagedModel, blocks: int, swap_blocks: int) -> None:
        """Compiles every kernel, so that no step's time includes that."""
        block_size = model.kernels.block_size
        tokens = min(40, blocks * block_size, model.shape.context_limit[0])
        table = list(range(-(-tokens // block_size)))
        for count in (tokens, 1):
            logits = model.logits([Row([PAD_TOKEN] * count, 0, table, range(count - 1, count))])
            sample(logits, [(Sampling(temperature=1.0, top_k=2), 0)])
        for to_host in (True, False) if swap_blocks else ():
            model.cache.copy(Copy(to_host, [0], [0]))


def step_rows(
    works: list[Work], drafts: list[list[int]]
) -> tuple[list[Row], list[tuple[Sampling, int]]]:
    """The rows of the forward pass, and how to sample each of its logits."""
    rows, choices = [], []
    for work, guessed in zip(works, drafts, strict=True):
        token_ids = work.token_ids + guessed
        logits = range(len(work.token_ids) - 1, len(token_ids)) if work.samples else range(0)
        for index in logits:
            choices.append((work.sampling, work.start + index + 1))
        if (
            work.padding
        ):  # after the real tokens, where causal attention keeps it from touching them
            token_ids += [PAD_TOKEN] * work.padding
        rows.append(Row(token_ids, work.start, work.blocks, logits))
    return rows, choices
