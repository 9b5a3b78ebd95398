"""A model loaded onto its device, with its pools and its thread. It can serve one run after another."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch

from engines.checkpoint import Checkpoint
from engines.probe import probe_costs, probe_peak
from engines.replica import Replica
from engines.runner import Runner
from engines.settings import EngineSettings
from research.core.scheduler import Scheduler
from research.costs import Costs
from research.errors import InputError
from research.metrics import Peak
from research.policy import Policy
from research.serving import Serving

T = TypeVar("T")


class Deployment:
    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, serving: Serving, *, swaps: bool) -> None:
        """Blocks until the model is loaded and warm. Without `swaps` there is no host pool."""
        self._thread = ThreadPoolExecutor(1, "model", initializer=torch.set_grad_enabled, initargs=(False,))
        kv, speculation = serving.kv, serving.speculation
        draft: Checkpoint | Literal["ngram"] | None = "ngram" if speculation.draft_tokens else None
        if draft and speculation.draft_model:
            draft = Checkpoint.open(speculation.draft_model, random_weights=checkpoint.random_weights)
        try:
            self.runner = self.call(Runner, checkpoint, settings, kv.block_size, draft)
            self.network = self.runner.network
            self.limits = serving.limits(
                self.network.shape, *self.call(self.runner.allocate, kv.blocks, kv.swap_blocks if swaps else 0)
            )
            self.roofline = self.call(probe_costs, self.network)
            self._eos = checkpoint.eos_token_ids()
        except BaseException:
            self.close()
            raise

    @cached_property
    def peak(self) -> Peak:
        return self.call(probe_peak, self.network)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs on the model's thread, to which torch's and numba's settings belong."""
        return self._thread.submit(function, *args).result()

    def replica(self, policy: Policy, costs: Costs | None = None) -> Replica:
        return Replica(Scheduler(policy, self.limits, costs or self.roofline), self.runner, self._thread, self._eos)

    def check_prompt(self, name: str, token_ids: Any) -> None:
        vocab = self.network.shape.vocab
        if not token_ids:
            raise InputError(f"{name} is empty")
        if set(map(type, token_ids)) != {int} or min(token_ids) < 0 or max(token_ids) >= vocab:
            wrong = next(token for token in token_ids if type(token) is not int or not 0 <= token < vocab)
            raise InputError(f"{name} has token id {wrong!r}, and the model's ids run from 0 to {vocab - 1}")

    def describe(self) -> dict[str, Any]:
        kernels = self.network.kernels
        on_gpu = kernels.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(kernels.device)
            if on_gpu
            else f"cpu, {self.call(torch.get_num_threads)} threads",
            "kernels": kernels.name,
            "dtype": str(kernels.dtype).removeprefix("torch."),
            "weight_bits": 8 * self.network.weight_bytes,
        }

    def close(self) -> None:
        self._thread.shutdown()
