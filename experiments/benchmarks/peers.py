"""Other engines, each as a function from jobs to the tokens that it generates for them."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields
from typing import Any

import torch

from engines.kernels.reference import Kernels
from engines.models.checkpoint import WEIGHT_FILES, Checkpoint, folder_of
from engines.models.weights import Weights
from research.errors import HeadwayError
from research.workloads.job import Job

Generate = Callable[[list[Job]], list[list[int]]]


def transformers_model(checkpoint: Checkpoint, kernels: Kernels) -> Any:
    """With the engine's weights, device and precision."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    auto: Any = transformers.AutoModelForCausalLM
    if not checkpoint.random_weights:
        return auto.from_pretrained(
            folder_of(checkpoint.path, WEIGHT_FILES, "model*.safetensors"), dtype=kernels.dtype
        ).to(kernels.device)
    with kernels.device:
        model = auto.from_config(
            transformers.AutoConfig.for_model(**checkpoint.config), dtype=kernels.dtype
        )
    weights = Weights(checkpoint, kernels.device)
    for name, parameter in model.named_parameters():
        ours = name.removeprefix("model.").removeprefix("transformer.")
        unbiased = name.endswith(
            "_proj.bias"
        )  # the engine's random Llama-family models have no biases
        parameter.data.copy_(torch.zeros(()) if unbiased else weights.get(ours, *parameter.shape))
    return model.eval()


@contextmanager
def transformers_batching(model: Any, batch: int, kv_tokens: int) -> Iterator[Generate]:
    """transformers' own continuous batching."""
    from transformers import ContinuousBatchingConfig, GenerationConfig

    on_gpu = model.device.type == "cuda"
    page_key = (
        "page_size"
        if "page_size" in {field.name for field in fields(ContinuousBatchingConfig)}
        else "block_size"
    )
    sizes: dict[str, Any] = {
        page_key: 32,
        "num_blocks": max(512, kv_tokens // 32 + 2 * batch),
        "max_batch_tokens": 2048 if on_gpu else 256,
    }
    batching = ContinuousBatchingConfig(
        **sizes, max_requests_per_batch=batch, allow_block_sharing=False
    )
    greedy = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    attention = model.config._attn_implementation
    stack = ExitStack()
    with ThreadPoolExecutor(
        1
    ) as short_lived:  # setting up does tensor work, whose OpenMP threads must not linger
        context = model.continuous_batching_context_manager(
            greedy, continuous_batching_config=batching
        )
        manager = short_lived.submit(stack.enter_context, context).result()

    def generate(jobs: list[Job]) -> list[list[int]]:
        ids = [
            manager.add_request(list(job.token_ids or ()), max_new_tokens=job.output_tokens)
            for job in jobs
        ]
        done: dict[str, list[int]] = {}
        while len(done) < len(jobs):
            result = manager.get_result(timeout=1)
            if (result is None and not manager.is_running()) or (result and result.error):
                raise HeadwayError(
                    f"transformers' continuous batching failed: {result and result.error}"
                )
            if result and result.is_finished():
                done[result.request_id] = result.generated_tokens
        return [done[key] for key in ids]

    with stack:
        yield generate
    model.set_attn_implementation(attention)


@contextmanager
def llama_server(command: list[str], batch: int, kv_tokens: int) -> Iterator[Generate]:
    """Starts llama.cpp's server on a free loopback port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--parallel",
        batch,
        "--ctx-size",
        kv_tokens + 256 * batch,
    ]
    flags += ["--threads", torch.get_num_threads(), "--cache-ram", 0]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(route: str, body: Any = None) -> Any:
        with opener.open(
            f"http://127.0.0.1:{port}/{route}", body and json.dumps(body).encode(), timeout=600
        ) as reply:
            return json.load(reply)

    def complete(job: Job) -> list[int]:
        body = {
            "prompt": job.token_ids,
            "n_predict": job.output_tokens,
            "temperature": 0,
            "samplers": ["temperature"],
        }
        return list(
            call(
                "completion",
                body | {"ignore_eos": True, "cache_prompt": False, "return_tokens": True},
            )["tokens"]
        )

    with subprocess.Popen(
        [*command, *map(str, flags)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            for _ in range(600):
                with suppress(OSError):
                    if server.poll() is not None or call("health"):
                        break
                time.sleep(0.1)
            if server.poll() is not None:
                raise HeadwayError(
                    f"bench.llama_server exited with status {server.returncode}: {' '.join(command)}"
                )
            with ThreadPoolExecutor(batch) as clients:
                yield lambda jobs: list(clients.map(complete, jobs))
        finally:
            server.kill()
