"""A model loaded onto its device, with its pools and its thread. It can serve one run after another."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, Literal, Protocol, TypeVar

import torch

from engines.executor.probe import probe_costs, probe_peak
from engines.executor.runner import Runner
from engines.models.checkpoint import Checkpoint
from engines.settings import EngineSettings
from research.cluster.settings import ServingSettings
from research.core.limits import Limits
from research.costs import Roofline
from research.models.shape import ModelShape
from research.results.metrics import Peak

T = TypeVar("T")


class Devices(Protocol):
    """Where the replicas' models run: one `Deployment` in this process, or `Workers`."""

    shape: ModelShape
    eos: frozenset[int]
    limits: Limits
    roofline: Roofline
    about: dict[str, Any]
    sentinels: list[int]  # for each worker, a file descriptor that becomes readable when it dies

    @property
    def peak(self) -> Peak: ...

    def submit(self, replica: int, function: Callable[..., T], *args: Any) -> Future[T]:
        """Queues `function(runner, *args)`."""

    def close(self) -> None: ...


class Deployment:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        serving: ServingSettings,
        *,
        swaps: bool,
    ) -> None:
        """Blocks until the model is loaded and warm. Without `swaps` there is no host pool."""
        self._thread = ThreadPoolExecutor(
            1, "model", initializer=torch.set_grad_enabled, initargs=(False,)
        )
        self.sentinels: list[int] = []
        kv, speculation = serving.kv, serving.speculation
        draft: Checkpoint | Literal["ngram"] | None = "ngram" if speculation.draft_tokens else None
        if draft and speculation.draft_model:
            draft = Checkpoint.open(
                speculation.draft_model, random_weights=checkpoint.random_weights
            )
        try:
            self.runner = self.call(Runner, checkpoint, settings, kv.block_size, draft)
            self.model, self.shape = self.runner.model, self.runner.model.shape
            pools = self.call(self.runner.allocate, kv.blocks, kv.swap_blocks if swaps else 0)
            self.limits = serving.limits(self.shape, *pools)
            self.roofline = self.call(probe_costs, self.model)
            self.eos = checkpoint.eos_token_ids()
            self.about = self.call(self._describe)
        except BaseException:
            self.close()
            raise

    @cached_property
    def peak(self) -> Peak:
        return self.call(probe_peak, self.model)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Runs on the model's thread, to which torch's and numba's settings belong."""
        return self._thread.submit(function, *args).result()

    def submit(self, replica: int, function: Callable[..., T], *args: Any) -> Future[T]:
        return self._thread.submit(function, self.runner, *args)

    def close(self) -> None:
        self._thread.shutdown()

    def _describe(self) -> dict[str, Any]:
        kernels = self.model.kernels
        on_gpu = kernels.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(kernels.device)
            if on_gpu
            else f"cpu, {torch.get_num_threads()} threads",
            "kernels": kernels.name,
            "dtype": str(kernels.dtype).removeprefix("torch."),
            "weight_bits": 8 * self.model.weight_bytes,
        }
