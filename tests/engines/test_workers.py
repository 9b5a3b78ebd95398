"""Replicas in worker processes, with KV that really moves between them."""

import asyncio
import itertools
import multiprocessing.connection
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from engines.clients.local import play
from engines.executor.workers import Workers
from engines.models.checkpoint import Checkpoint
from engines.runtime.service import Service
from research import Router
from research.cluster.cluster import Fleet
from research.cluster.settings import KV, ServingSettings, Speculation
from research.policies import ChunkedPrefill
from research.results.tables import Results
from research.routers import RoundRobin
from research.workloads.client import Workload
from tests.engines.support import deploy, generated_by_transformers, mixed_jobs, outputs, settings

JOBS = [job.replace(arrival_ns=0) for job in mixed_jobs()]


def workers(path, count, kernels="auto", **speculation):
    """One prefill worker, and decode workers whose pools are too small for all of `JOBS`."""
    checkpoint = Checkpoint.open(path)
    backend = settings(kernels, device="cpu", threads=1)
    kv = KV(block_size=4, blocks=14, swap_blocks=64)
    serving = ServingSettings(kv, speculation=Speculation(**speculation))
    return closing(Workers(checkpoint, backend, serving, swaps=True, prefill=1, count=count))


def fleet(count, **policy):
    return Fleet([ChunkedPrefill(token_budget=12, **policy) for _ in range(count)], 1, RoundRobin())


def kill_at_fifth_ending(process):
    """Returns a `progress` callback for `play`."""
    endings = itertools.count(1)

    def progress(ended):
        if next(endings) == 5:
            process.kill()

    return progress


def test_prefill_and_decode_workers_give_transformers_tokens_through_decode_side_preemption(tiny):
    model, folder = tiny()
    want = generated_by_transformers(model, JOBS)
    with workers(folder, 2, draft_tokens=2, draft_model=folder) as pair:
        assert pair.about["device"] == "cpu, 1 threads"
        for preemption, how in (("recompute", "evicted"), ("swap", "swapped")):
            record, _ = play(pair, Workload(JOBS), fleet(2, preemption=preemption))
            assert outputs(record) == want
            prefill_steps = record.replica_steps[0]
            on_decode = [each.how for each in record.absences if each.step >= prefill_steps]
            assert on_decode.count("transfer") == len(JOBS)
            assert how in on_decode
    assert not any(psutil.pid_exists(process.pid) for process in pair.processes)


def test_a_dead_workers_requests_fail_with_a_reason_and_the_others_go_on(tiny):
    model, folder = tiny()
    jobs = [job.replace(arrival_ns=0, output_tokens=20) for job in mixed_jobs(24)]
    want = generated_by_transformers(model, jobs)
    with workers(folder, 3, "reference") as three:
        kill_decoder = kill_at_fifth_ending(three.processes[2])
        record, _ = play(three, Workload(jobs, concurrency=4), fleet(3), progress=kill_decoder)
        failed = [sequence for sequence in record.sequences if sequence.status == "failed"]
        assert 1 <= len(failed) <= 4
        assert all(each.replica == 2 and "worker" in each.reason for each in failed)
        right = [ours for ours, theirs in zip(outputs(record), want, strict=True) if ours == theirs]
        assert len(right) == 24 - len(failed)

        kill_prefiller = kill_at_fifth_ending(three.processes[0])
        record, _ = play(three, Workload(jobs, concurrency=4), fleet(3), progress=kill_prefiller)
        assert {sequence.status for sequence in record.sequences} == {"finished", "failed"}
        assert record.sequences[-1].reason == "the worker of replica 0 died"
    assert not any(psutil.pid_exists(process.pid) for process in three.processes)


def test_a_decode_worker_that_dies_while_idle_gets_no_more_requests(tiny):
    _, folder = tiny()
    with workers(folder, 3, "reference") as three:
        # A whole process group gets this signal, and it must not end a drain.
        three.processes[2].terminate()
        three.processes[1].kill()
        multiprocessing.connection.wait([three.sentinels[1]])
        record, _ = play(three, Workload(JOBS), fleet(3))
    assert {(each.status, each.replica) for each in record.sequences} == {("finished", 2)}


@pytest.mark.parametrize("prefill", [0, 1])
def test_a_router_that_raises_leaves_nobody_waiting_and_the_record_whole(tiny, prefill):
    class Broken(Router):
        def route(self, request, replicas, now):
            return replicas[int(request.id) * 9]

    async def main(service):
        serving = asyncio.create_task(service.run())
        for job in JOBS[:2]:
            service.add(job, list(job.token_ids))
        await serving

    # One model serves all three replicas, since no KV gets as far as moving.
    _, folder = tiny()
    with deploy(folder) as deployment:
        policies = [ChunkedPrefill() for _ in range(3)]
        service = Service(deployment, Fleet(policies, prefill, Broken()))
        asyncio.run(main(service))
    table = Results(service.cluster.record(), Workload(JOBS[:2])).requests
    assert all("router Broken: route() raised IndexError" in reason for reason in table["reason"])
    assert service.cluster.outage


@pytest.mark.timeout(120)
def test_workers_do_not_outlive_a_killed_parent(tiny):
    _, folder = tiny()
    script = f"""
import time
from tests.engines.test_workers import workers
with workers({folder!r}, 2, "reference"):
    print(flush=True)
    time.sleep(100)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        parent.kill()
    _, alive = psutil.wait_procs(children, timeout=30)
    assert len(children) >= 2
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
