"""Moves KV blocks between workers, over `torch.distributed`. A worker's rank is its replica's number."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
from torch import distributed

from engines.executor.kv_cache import upload
from engines.executor.runner import Runner

TIMEOUT = timedelta(seconds=120)
_sends = ThreadPoolExecutor(1, "send")


def connect(runner: Runner, rendezvous: str, rank: int, workers: int, prefill_workers: int) -> None:
    """Every worker calls this at once. Each pair trades a block, since NCCL connects on first use and blocks then."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    for backend in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{backend}_SOCKET_IFNAME", loopback)
    on_gpu = runner.model.kernels.device.type == "cuda"
    distributed.init_process_group("nccl" if on_gpu else "gloo", rendezvous, TIMEOUT, workers, rank)
    for peer in (
        range(prefill_workers, workers) if rank < prefill_workers else range(prefill_workers)
    ):
        (send_kv if rank < prefill_workers else receive_kv)(runner, [0], peer)


def send_kv(runner: Runner, blocks: list[int], target: int) -> None:
    """Returns once the blocks are copied out of the pool, without waiting for the target."""
    for model in runner.models:
        pool = model.cache.device
        sending = distributed.isend(
            pool.index_select(2, upload(torch.tensor(blocks), pool.device)), target
        )
        if sending and not pool.is_cuda:
            _sends.submit(sending.wait)  # gloo drops a send that nobody holds on to


def receive_kv(runner: Runner, blocks: list[int], source: int) -> None:
    for model in runner.models:
        pool = model.cache.device
        incoming = pool.new_empty(*pool.shape[:2], len(blocks), *pool.shape[3:])
        distributed.recv(incoming, source)
        pool.index_copy_(2, upload(torch.tensor(blocks), pool.device), incoming)
