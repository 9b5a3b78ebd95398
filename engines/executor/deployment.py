"""A model loaded onto its device, with its KV pools and its own thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch

from engines.executor.probe import probe_costs, probe_peak
from engines.executor.runner import Runner
from engines.executor.step_input import StepInput, StepOutput
from engines.models.checkpoint import Checkpoint
from engines.models.end_tokens import end_token_ids, tokenizer_of
from engines.settings import EngineSettings
from research.cluster.settings import ServingSettings, Speculation
from research.core import Limits
from research.costs import Roofline
from research.models.shape import ModelShape
from research.results.work import Peak

T = TypeVar("T")


class Devices(Protocol):
    """Where the replicas' models run: one `Deployment` in this process, or `Workers`."""

    shape: ModelShape
    eos: frozenset[int]  # the token ids that end an output
    limits: Limits
    roofline: Roofline
    about: dict[str, Any]  # the device, kernels and number formats, for the results
    sentinels: list[int]  # for each worker, a file descriptor that becomes readable when it dies

    @property
    def peak(self) -> Peak:
        """The most that one replica's device can do. It is measured on first use."""

    def submit(self, replica: int, function: Callable[..., T], *args: Any) -> Future[T]:
        """Queues `function(runner, *args)`. A replica runs its calls one at a time, in order."""

    def launch(self, replica: int, step: StepInput) -> Future[StepOutput]:
        """Queues a step, in order with those calls. The future is done when the step has ended."""

    def close(self) -> None:
        """Ends the threads and processes. Nothing may be submitted afterwards."""


class Deployment:
    """One model in this process. It can serve one run after another."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        serving: ServingSettings,
        *,
        swaps: bool,
    ) -> None:
        """Blocks until the model is loaded and warm. Without `swaps` there is no swap space."""
        self.sentinels: list[int] = []
        self._thread = ThreadPoolExecutor(
            max_workers=1,
            thread_name_prefix="model",
            initializer=torch.set_grad_enabled,
            initargs=(False,),
        )
        self._collector = ThreadPoolExecutor(max_workers=1, thread_name_prefix="collector")
        kv = serving.kv
        draft = _draft_model(serving.speculation, checkpoint)
        try:
            self.tokenizer = tokenizer_of(checkpoint)
            self.eos = end_token_ids(checkpoint, self.tokenizer)
            self.runner = self.call(Runner, checkpoint, settings, kv.block_size, draft, self.eos)
            self.model = self.runner.model
            self.shape = self.model.shape
            if self.model.kernels.device.type == "cuda":
                # Or its first wait would open a context on GPU 0, which takes memory there.
                self._collector.submit(torch.cuda.set_device, self.model.kernels.device)
            swap_blocks = kv.swap_blocks if swaps else 0
            sizes = self.call(
                self.runner.allocate, kv.blocks, swap_blocks, kv.used_host_cache_blocks
            )
            self.limits = serving.limits(self.shape, sizes.blocks, sizes.swap_blocks)
            self.roofline = self.call(probe_costs, self.model)
            self.about = self.call(self._describe)
        except BaseException:
            self.close()
            raise

    @cached_property
    def peak(self) -> Peak:
        return self.call(probe_peak, self.model)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """Returns `function(*args)`, run on the model's thread.

        All work on the model must run there, since torch's and numba's settings belong to a thread.
        """
        return self._thread.submit(function, *args).result()

    def submit(self, replica: int, function: Callable[..., T], *args: Any) -> Future[T]:
        return self._thread.submit(function, self.runner, *args)

    def launch(self, replica: int, step: StepInput) -> Future[StepOutput]:
        # Another thread waits for the tokens, so that the model's can go on to the next step.
        launching = self.submit(replica, Runner.launch, step)
        return self._collector.submit(lambda: self.runner.collect(launching.result()))

    def close(self) -> None:
        self._thread.shutdown()
        self._collector.shutdown()

    def _describe(self) -> dict[str, Any]:
        kernels = self.model.kernels
        if kernels.device.type == "cuda":
            device = torch.cuda.get_device_name(kernels.device)
        else:
            device = f"cpu, {torch.get_num_threads()} threads"
        return {
            "device": device,
            "kernels": kernels.name,
            "kernel_variant": kernels.variant,
            "dtype": str(kernels.dtype).removeprefix("torch."),
            "weight_bits": 8 * self.model.weight_bytes,
        }


def _draft_model(speculation: Speculation, target: Checkpoint) -> Checkpoint | None:
    if not (speculation.draft_tokens and speculation.draft_model):
        return None
    return Checkpoint.open(
        speculation.draft_model, random_weights=target.random_weights, key="speculation.draft_model"
    )
