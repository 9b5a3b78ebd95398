"""Does one step for real: the swaps, one forward pass and the sampling.

A step has two halves. `launch` gives the device its work, and `collect` waits for the tokens. The
next step can be launched in between, since it finds those tokens on the device.
"""

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import torch

from engines.executor.drafts import Drafter, ModelDrafter, NgramDrafter, verify, with_drafts
from engines.executor.kv_cache import PoolSizes
from engines.executor.memory import download, free_bytes
from engines.executor.paged_model import PagedModel
from engines.executor.probe import timed, warm_up
from engines.executor.request_state import RequestState
from engines.executor.step_input import StepInput, StepOutput
from engines.models.checkpoint import Checkpoint
from engines.settings import EngineSettings
from research.errors import InputError

GPU_WORKSPACE_SHARE = 0.05  # for activations, logits and graphs
HOST_POOL_BYTES = 4 << 30  # a default pool in host memory: a CPU's KV cache, and the swap space


class Launched(NamedTuple):
    """A step that the device has been given, and may not have finished."""

    wait_for_tokens: Callable[[], list[int]]  # one for each logit
    drafts: list[list[int]]  # of each row that samples, if there is a drafter


class Runner:
    """Everything here but `collect` must run on the model's thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        block_size: int,
        draft: Checkpoint | None = None,
        eos: Collection[int] = (),
    ) -> None:
        """Without a `draft` model, any drafts come from prompt lookup."""
        self.settings = settings
        self.model_s = 0.0  # spent in forward passes and sampling, so far
        self.model = PagedModel(checkpoint, settings, block_size)
        self.models = [self.model]  # and any draft model
        self._requests = RequestState(self.model.kernels, eos)
        self._drafter: Drafter = NgramDrafter()
        if draft is not None:
            vocab = self.model.shape.vocab
            if draft.config.get("vocab_size") != vocab:
                raise InputError(
                    f"the draft model {draft.path} does not have the model's vocabulary of {vocab}"
                )
            draft_model = PagedModel(draft, settings, block_size)
            self.models.append(draft_model)
            self._drafter = ModelDrafter(draft_model)

    def allocate(
        self, blocks: int | None, swap_blocks: int | None, host_cache_blocks: int = 0
    ) -> PoolSizes:
        """Makes the pools and warms the kernels up. Returns the pools' sizes.

        A size of None is taken from the free memory.
        """
        device = self.model.kernels.device
        block_bytes = sum(model.block_bytes for model in self.models)
        host_bytes = min(HOST_POOL_BYTES, free_bytes(torch.device("cpu")) // 3)
        if blocks is None:
            pool_bytes = self._gpu_pool_bytes() if device.type == "cuda" else host_bytes
            blocks = pool_bytes // block_bytes
        if blocks < 1:
            raise InputError(f"the model's weights leave no memory on {device} for the KV cache")
        if swap_blocks is None:
            swap_blocks = min(blocks, host_bytes // block_bytes)
        sizes = PoolSizes(blocks, swap_blocks, host_cache_blocks)
        for model in self.models:
            model.allocate(sizes, self._requests)
            if self.settings.cudnn:
                model.kernels.race_cudnn(partial(timed, device=device))
            warm_up(model)
        return sizes

    def launch(self, step: StepInput) -> Launched:
        """Queues a step on the device, after those before it. On a CPU, that is to run it."""
        for copy in step.copies:
            for model in self.models:
                model.cache.copy(copy)
        self._requests.apply(step.changes)
        rows = step.rows
        drafts = []
        if step.draftables:
            proposed = self._drafter.propose(rows, step.draftables)
            drafts = [own for row, own in zip(rows, proposed, strict=True) if row.logits]
            rows = list(map(with_drafts, rows, proposed))

        began_s = time.perf_counter()
        wait_for_tokens = download(self.model.sample(rows, step.decodes))
        self.model_s += time.perf_counter() - began_s
        return Launched(wait_for_tokens, drafts)

    def collect(self, launched: Launched) -> StepOutput:
        """Waits for a step to end."""
        began_s = time.perf_counter()
        token_ids = launched.wait_for_tokens()
        self.model_s += time.perf_counter() - began_s
        if launched.drafts:
            return verify(launched.drafts, token_ids)
        return StepOutput(token_ids, verdicts=[])

    def _gpu_pool_bytes(self) -> int:
        device = self.model.kernels.device
        _, total_bytes = torch.cuda.mem_get_info(device)
        kept_back = 1 - self.settings.memory_utilization + GPU_WORKSPACE_SHARE
        return int(free_bytes(device) - total_bytes * kept_back)
