"""A worker process for each replica, on a GPU of its own or a share of the cores.

The replicas' schedulers stay in this process. `worker.py` has the other side.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import (
    BrokenExecutor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    as_completed,
)
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from engines.executor import worker
from engines.executor.step_input import StepInput, StepOutput
from engines.executor.transport import connect
from engines.models.checkpoint import Checkpoint
from engines.settings import EngineSettings
from engines.signals import ignoring_stop_signals
from research.cluster.settings import ServingSettings
from research.core import Limits
from research.errors import HeadwayError, InputError
from research.results.work import Peak

T = TypeVar("T")


class Placement(NamedTuple):
    """Where one worker runs."""

    settings: EngineSettings  # with its own device and number of threads
    cores: list[int]  # to pin it to; none if it has a GPU


class Workers:
    """The `Devices` of a cluster: each replica's model is a `Deployment` in its own process."""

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
        """Blocks until all `count` workers are loaded and connected.

        The first `prefill` of them send KV to the others.
        """
        placements = _place_workers(settings, count)
        if not checkpoint.random_weights:
            checkpoint.weight_files()  # download once, not in every worker
        # Steps' results come by a pipe of their own, so that a worker can go on to the next launch.
        pipes = [multiprocessing.Pipe(duplex=False) for _ in placements]
        self._results = [receiver for receiver, _ in pipes]
        senders = [sender for _, sender in pipes]
        self._collectors = [ThreadPoolExecutor(1, "collector") for _ in placements]
        with ignoring_stop_signals():  # this starts multiprocessing's tracker of their semaphores
            self._executors = list(map(_new_executor, placements, senders))
        self._rendezvous_folder = tempfile.TemporaryDirectory()
        self.processes: list[BaseProcess] = []
        try:
            self.processes = self._start_processes()
            for sender in senders:
                sender.close()  # the worker's is then the only one, and its death ends the pipe
            self.sentinels = [process.sentinel for process in self.processes]
            loads = [
                executor.submit(worker.load, checkpoint, placement.settings, serving, swaps)
                for executor, placement in zip(self._executors, placements, strict=True)
            ]
            _wait_for_start(loads)
            self.limits = self._common_limits()
            self.shape = self._read_from_first("shape")
            self.eos = self._read_from_first("eos")
            self.roofline = self._read_from_first("roofline")
            self.about = self._read_from_first("about")
            if prefill:
                self._connect(prefill)
        except BaseException:
            self.close()
            raise

    @cached_property
    def peak(self) -> Peak:
        peak: Peak = self._read_from_first("peak")
        return peak

    def submit(self, replica: int, function: Callable[..., T], *args: Any) -> Future[T]:
        return self._executors[replica].submit(worker.call, function, *args)

    def launch(self, replica: int, step: StepInput) -> Future[StepOutput]:
        queued = self._executors[replica].submit(worker.launch, step)
        return self._collectors[replica].submit(_collect, queued, self._results[replica])

    def close(self) -> None:
        # Workers keep nothing worth saving, and one may be stuck on a peer that has died.
        for process in self.processes:
            process.kill()
        for executor in (*self._executors, *self._collectors):
            executor.shutdown(cancel_futures=True)
        self._rendezvous_folder.cleanup()

    def _start_processes(self) -> list[BaseProcess]:
        """Returns the workers' processes in order. An executor starts its own on the first call."""
        pids = _wait_for_start([executor.submit(os.getpid) for executor in self._executors])
        children = {child.pid: child for child in multiprocessing.active_children()}
        return [children[pid] for pid in pids if pid in children]

    def _common_limits(self) -> Limits:
        """The limits that every worker can meet. Each sized its pools from its own free memory."""
        reads = [executor.submit(worker.read, "limits") for executor in self._executors]
        all_limits: list[Limits] = _wait_for_start(reads)
        return replace(
            all_limits[0],
            blocks=min(limits.blocks for limits in all_limits),
            swap_blocks=min(limits.swap_blocks for limits in all_limits),
        )

    def _connect(self, prefill: int) -> None:
        rendezvous = Path(self._rendezvous_folder.name, "rendezvous").as_uri()
        count = len(self._executors)
        _wait_for_start(
            [self.submit(rank, connect, rendezvous, rank, count, prefill) for rank in range(count)]
        )

    def _read_from_first(self, name: str) -> Any:
        return self._executors[0].submit(worker.read, name).result()


def _new_executor(placement: Placement, results: Connection) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(
        max_workers=1,
        mp_context=multiprocessing.get_context("spawn"),
        initializer=worker.start,
        initargs=(placement.cores, results),
    )


def _collect(queued: Future[None], results: Connection) -> StepOutput:
    queued.result()
    try:
        output: StepOutput | Exception = results.recv()
    except (EOFError, OSError) as error:
        raise BrokenExecutor("the worker died") from error
    if isinstance(output, Exception):
        raise output
    return output


def _wait_for_start(futures: list[Future[T]]) -> list[T]:
    """Returns the results of one stage of the workers' start, in order.

    The first error is raised at once, since the other workers may be waiting for the failed one.
    """
    try:
        for future in as_completed(futures):
            future.result()
    except BrokenExecutor as error:
        raise HeadwayError(
            "a worker died while it was starting; is there memory for every replica?"
        ) from error
    return [future.result() for future in futures]


def _place_workers(settings: EngineSettings, count: int) -> list[Placement]:
    if settings.device not in ("auto", "cpu", "cuda"):
        raise InputError(
            "with several replicas, backend.device must be auto, cpu or cuda; "
            "see CUDA_VISIBLE_DEVICES"
        )
    gpus = torch.cuda.device_count()
    if settings.device == "cpu" or (settings.device == "auto" and gpus == 0):
        return _share_cores(settings, count)
    if count > gpus:
        raise InputError(f"the cluster's {count} replicas need a GPU each, and torch sees {gpus}")
    return [Placement(replace(settings, device=f"cuda:{gpu}"), cores=[]) for gpu in range(count)]


def _share_cores(settings: EngineSettings, count: int) -> list[Placement]:
    """Gives each worker an equal share. With more workers than cores, they take turns at them."""
    if hasattr(os, "sched_getaffinity"):
        cores = sorted(os.sched_getaffinity(0))
    else:
        cores = list(range(os.cpu_count() or 1))
    cores_each = max(1, len(cores) // count)
    threads = settings.threads or max(1, torch.get_num_threads() // count)
    on_cpu = replace(settings, device="cpu", threads=threads)

    placements = []
    for index in range(count):
        first = index * cores_each % len(cores)
        placements.append(Placement(on_cpu, cores[first : first + cores_each]))
    return placements
