"""A worker process for each replica, on a GPU of its own or a share of the cores. Their schedulers stay here."""

import multiprocessing
import os
import signal
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, as_completed
from dataclasses import replace
from functools import cached_property
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch

from engines.executor.deployment import Deployment
from engines.executor.transport import connect
from engines.models.checkpoint import Checkpoint
from engines.settings import EngineSettings
from research.cluster.settings import ServingSettings
from research.errors import HeadwayError, InputError
from research.results.metrics import Peak

T = TypeVar("T")


class Workers:
    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        serving: ServingSettings,
        *,
        swaps: bool,
        prefill: int,
        count: int,
    ) -> None:
        """Blocks until all `count` are loaded and connected. The first `prefill` send KV to the others."""
        places = _places(settings, count)
        if not checkpoint.random_weights:
            checkpoint.weight_files()  # download once
        spawn = multiprocessing.get_context("spawn")
        self._executors = [ProcessPoolExecutor(1, spawn, _start, (cores,)) for _, cores in places]
        self._meeting = tempfile.TemporaryDirectory()
        self.processes: list[BaseProcess] = []
        try:
            pids = self._on_all(os.getpid, [()] * count)
            self.processes += [
                child
                for pid in pids
                for child in multiprocessing.active_children()
                if child.pid == pid
            ]
            self.sentinels = [process.sentinel for process in self.processes]
            self._on_all(_load, [(checkpoint, own, serving, swaps) for own, _ in places])
            pools = self._on_all(_read, [("limits",)] * count)
            self.limits = replace(
                pools[0],
                blocks=min(pool.blocks for pool in pools),
                swap_blocks=min(pool.swap_blocks for pool in pools),
            )
            self.shape, self.eos, self.roofline, self.about = map(
                self._of_first, ("shape", "eos", "roofline", "about")
            )
            if prefill:
                rendezvous = Path(self._meeting.name, "rendezvous").as_uri()
                self._on_all(
                    _call, [(connect, rendezvous, rank, count, prefill) for rank in range(count)]
                )
        except BaseException:
            self.close()
            raise

    @cached_property
    def peak(self) -> Peak:
        return self._of_first("peak")  # type: ignore[no-any-return]

    def submit(self, replica: int, function: Callable[..., T], *args: Any) -> Future[T]:
        return self._executors[replica].submit(_call, function, *args)

    def close(self) -> None:
        """Workers keep nothing worth saving, and one may be stuck on a peer that has died."""
        for process in self.processes:
            process.kill()
        for executor in self._executors:
            executor.shutdown(cancel_futures=True)
        self._meeting.cleanup()

    def _of_first(self, name: str) -> Any:
        return self._executors[0].submit(_read, name).result()

    def _on_all(self, function: Callable[..., T], arguments: list[tuple[Any, ...]]) -> list[T]:
        futures = [
            each.submit(function, *args)
            for each, args in zip(self._executors, arguments, strict=True)
        ]
        try:
            for future in as_completed(futures):  # the first error, whoever else is still waiting
                future.result()
        except BrokenExecutor as error:
            raise HeadwayError(
                "a worker died while it was starting; is there memory for every replica?"
            ) from error
        return [future.result() for future in futures]


def _places(settings: EngineSettings, count: int) -> list[tuple[EngineSettings, list[int]]]:
    """Each worker's settings, and the cores to pin it to."""
    gpus = torch.cuda.device_count()
    if settings.device not in ("auto", "cpu", "cuda"):
        raise InputError(
            "with several replicas, backend.device must be auto, cpu or cuda; see CUDA_VISIBLE_DEVICES"
        )
    if settings.device == "cuda" or (settings.device == "auto" and gpus):
        if count > gpus:
            raise InputError(
                f"the cluster's {count} replicas need a GPU each, and torch sees {gpus}"
            )
        return [(replace(settings, device=f"cuda:{index}"), []) for index in range(count)]
    cores = sorted(
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    share = max(1, len(cores) // count)
    own = replace(
        settings, device="cpu", threads=settings.threads or max(1, torch.get_num_threads() // count)
    )
    return [(own, cores[index * share % len(cores) :][:share]) for index in range(count)]


# The rest runs in a worker.
_deployment: Deployment


def _start(cores: list[int]) -> None:
    # These reach a whole process group, and the parent may want to drain.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _load(
    checkpoint: Checkpoint, settings: EngineSettings, serving: ServingSettings, swaps: bool
) -> None:
    global _deployment
    _deployment = Deployment(checkpoint, settings, serving, swaps=swaps)


def _read(name: str) -> Any:
    return getattr(_deployment, name)


def _call(function: Callable[..., T], *args: Any) -> T:
    return _deployment.submit(0, function, *args).result()
