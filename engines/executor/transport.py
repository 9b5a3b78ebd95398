"""Moves KV blocks between workers, over `torch.distributed`. A worker's rank is its replica."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from torch import distributed

from engines.executor.runner import Runner
from research.core import Blocks

TIMEOUT = timedelta(seconds=120)
_send_waiter = ThreadPoolExecutor(max_workers=1, thread_name_prefix="send")


def connect(runner: Runner, rendezvous: str, rank: int, workers: int, prefill_workers: int) -> None:
    """Joins the workers' group, and returns once this worker can reach all of its peers.

    Every worker must call this at the same time. The first `prefill_workers` ranks are the senders.
    """
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
    on_gpu = runner.model.kernels.device.type == "cuda"
    distributed.init_process_group(
        backend="nccl" if on_gpu else "gloo",
        init_method=rendezvous,
        timeout=TIMEOUT,
        world_size=workers,
        rank=rank,
    )

    # Each pair trades a block now, since NCCL connects on first use and blocks while it does.
    if rank < prefill_workers:
        for target in range(prefill_workers, workers):
            send_kv(runner, [0], target)
    else:
        for source in range(prefill_workers):
            receive_kv(runner, [0], source)


def send_kv(runner: Runner, blocks: Blocks, target: int) -> None:
    """Returns once the blocks are copied out of the pool, without waiting for the target."""
    for model in runner.models:
        outgoing = model.cache.read(blocks)
        sending = distributed.isend(outgoing, target)
        if sending and not outgoing.is_cuda:
            _send_waiter.submit(sending.wait)  # gloo drops a send that nobody holds on to


def receive_kv(runner: Runner, blocks: Blocks, source: int) -> None:
    """Waits for the next `send_kv` from `source`, and writes what it sent to `blocks`."""
    for model in runner.models:
        incoming = model.cache.new_buffer(len(blocks))
        distributed.recv(incoming, source)
        model.cache.write(blocks, incoming)
