"""The host must be able to run a step ahead of a GPU.

The GPU path runs here on torch's meta device, whose tensors have no values. So it would raise if a
launch read anything back, and all that a step does is to take time.
"""

import multiprocessing
import threading

import pytest
import torch

from engines.clients.local import play
from engines.executor import paged_model, probe, runner, worker
from engines.executor.step_input import StepInput
from engines.kernels.batch import LAST_SAMPLED, Row
from research.policies import ChunkedPrefill
from research.workloads.client import Workload
from research.workloads.job import Job, Sampling
from tests.engines.support import GPU, deploy, needs_triton


class SlowDevice:
    """A step does not end until the next is launched, or until `step_s` have passed."""

    def __init__(self, steps, step_s):
        self.events = []
        self._step_s = step_s
        self._launches = [threading.Event() for _ in range(steps + 1)]
        self._launches[steps].set()  # nothing follows the last
        self._next = 0

    def download(self, tokens):
        step = self._next
        self._next += 1
        self.events.append(f"launch {step}")
        self._launches[step].set()

        def wait():
            self._launches[step + 1].wait(self._step_s)
            self.events.append(f"collect {step}")
            return [step] * len(tokens)

        return wait


@pytest.fixture
def valueless(tiny, monkeypatch):
    from engines.kernels.gpu import TritonKernels

    def on_meta(settings, shape, block_size, stored_as):
        kernels = TritonKernels(shape, block_size, torch.device("meta"), torch.float16)
        kernels.launch = lambda *args, **options: None
        return kernels

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(paged_model, "choose_kernels", on_meta)
    monkeypatch.setattr(probe, "download", lambda tokens: list)
    monkeypatch.setitem(probe.PREFILL_TOKENS, "meta", 64)
    monkeypatch.setattr("engines.executor.deployment.end_token_ids", lambda *_: {100})
    with deploy(tiny()[1], swap_blocks=0, blocks=400) as deployment:
        yield deployment


def events_of(deployment, monkeypatch, plan_ahead, step_s):
    """Chunks run eagerly and in graphs, beside decodes that are greedy and sampled."""
    device = SlowDevice(steps=5, step_s=step_s)
    monkeypatch.setattr(runner, "download", device.download)
    sampled = Sampling(temperature=1.0, top_k=5, top_p=0.9)
    jobs = [Job(str(n), 200, 4, sampling=sampled if n else Sampling()) for n in range(3)]
    policy = ChunkedPrefill(token_budget=550, plan_ahead=plan_ahead)
    record, _ = play(deployment, Workload(jobs), policy)
    outputs = [sequence.output_ids for sequence in record.sequences]
    assert outputs == [[0, 1, 2, 3], [0, 1, 2, 3], [1, 2, 3, 4]]
    return ", ".join(device.events)


@needs_triton
def test_the_next_step_is_launched_before_this_one_is_collected(valueless, monkeypatch):
    assert events_of(valueless, monkeypatch, plan_ahead=True, step_s=30) == (
        "launch 0, launch 1, collect 0, launch 2, collect 1, "
        "launch 3, collect 2, launch 4, collect 3, collect 4"
    )


@needs_triton
def test_without_planning_ahead_it_is_not(valueless, monkeypatch):
    assert events_of(valueless, monkeypatch, plan_ahead=False, step_s=0.02) == ", ".join(
        f"launch {step}, collect {step}" for step in range(5)
    )


@pytest.fixture
def results(valueless, monkeypatch):
    """Makes this process a worker. Returns the parent's end of its pipe."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    monkeypatch.setattr(worker, "_deployment", valueless, raising=False)
    monkeypatch.setattr(worker, "_results", sender, raising=False)
    with receiver, sender:
        yield receiver


@needs_triton
def test_a_worker_also_launches_ahead(results, monkeypatch):
    device = SlowDevice(steps=2, step_s=30)
    monkeypatch.setattr(runner, "download", device.download)
    for start in range(2):
        worker.launch(StepInput(rows=[Row([LAST_SAMPLED], start, 1, range(1))]))
    assert [results.recv().token_ids for _ in range(2)] == [[0], [1]]
    assert device.events == ["launch 0", "launch 1", "collect 0", "collect 1"]


@needs_triton
def test_a_workers_error_reaches_the_parent_even_if_it_cannot_be_pickled(results, monkeypatch):
    def broken(tokens):
        raise ValueError("lost the device", threading.Lock())

    monkeypatch.setattr(runner, "download", broken)
    worker.launch(StepInput())
    assert results.poll(30)
    assert "lost the device" in str(results.recv())


@pytest.mark.skipif(not GPU, reason="it needs a GPU")
def test_on_a_gpu_no_launch_waits_for_it(tiny, monkeypatch):
    launch = runner.Runner.launch

    def strict(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    jobs = [Job(str(n), 200, 40, sampling=Sampling(temperature=n / 2)) for n in range(4)]
    with deploy(tiny()[1], blocks=160, swap_blocks=200) as deployment:
        monkeypatch.setattr(runner.Runner, "launch", strict)
        policy = ChunkedPrefill(token_budget=550, preemption="swap")
        record, _ = play(deployment, Workload(jobs), policy)
    assert "swapped" in {absence.how for absence in record.absences}
