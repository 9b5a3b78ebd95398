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
from functools import partial
from typing import Any

import torch

from engines.models.checkpoint import WEIGHT_FILES, Checkpoint, folder_of
from engines.models.weights import Weights
from research.errors import HeadwayError
from research.workloads.job import Job

Generate = Callable[[list[Job]], list[list[int]]]

PAGE_TOKENS = 32  # of transformers' KV cache
NO_TOKEN = -1  # as the end token, it makes every output run to its full length
LOOPBACK = "127.0.0.1"
START_TIMEOUT_S = 60
REPLY_TIMEOUT_S = 600

_without_proxies = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def transformers_model(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> Any:
    """Returns transformers' model, with the engine's weights."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    auto: Any = transformers.AutoModelForCausalLM
    if not checkpoint.random_weights:
        folder = folder_of(checkpoint.path, WEIGHT_FILES, "model*.safetensors")
        return auto.from_pretrained(folder, dtype=dtype).to(device)

    config = transformers.AutoConfig.for_model(**checkpoint.config)
    with device:
        model = auto.from_config(config, dtype=dtype)
    weights = Weights(checkpoint, device)
    for name, parameter in model.named_parameters():
        # The engine's random Llama-family models have no biases. Its GPT-2 has them all.
        if name.endswith("_proj.bias") and config.model_type != "gpt2":
            parameter.data.zero_()
        else:
            our_name = name.removeprefix("model.").removeprefix("transformer.")
            parameter.data.copy_(weights.get(our_name, *parameter.shape))
    return model.eval()


@contextmanager
def transformers_batching(model: Any, batch: int, kv_tokens: int) -> Iterator[Generate]:
    """Starts transformers' own continuous batching, and leaves the model as it was found."""
    from transformers import GenerationConfig

    greedy = GenerationConfig(do_sample=False, eos_token_id=NO_TOKEN, pad_token_id=0)
    batching = _batching_config(batch, kv_tokens, on_gpu=model.device.type == "cuda")
    attention = model.config._attn_implementation
    context = model.continuous_batching_context_manager(greedy, continuous_batching_config=batching)
    with ExitStack() as stack:
        # Setting up does tensor work, whose OpenMP threads must not linger.
        with ThreadPoolExecutor(1) as short_lived:
            manager = short_lived.submit(stack.enter_context, context).result()
        yield partial(_generate_with_transformers, manager)
    model.set_attn_implementation(attention)


def _batching_config(batch: int, kv_tokens: int, *, on_gpu: bool) -> Any:
    from transformers import ContinuousBatchingConfig

    names = {field.name for field in fields(ContinuousBatchingConfig)}
    page_key = "page_size" if "page_size" in names else "block_size"  # it depends on the version
    options: dict[str, Any] = {
        page_key: PAGE_TOKENS,
        "num_blocks": max(512, kv_tokens // PAGE_TOKENS + 2 * batch),
        "max_batch_tokens": 2048 if on_gpu else 256,
        "max_requests_per_batch": batch,
        "allow_block_sharing": False,
    }
    return ContinuousBatchingConfig(**options)


def _generate_with_transformers(manager: Any, jobs: list[Job]) -> list[list[int]]:
    request_ids = [
        manager.add_request(list(job.token_ids or ()), max_new_tokens=job.output_tokens)
        for job in jobs
    ]
    outputs: dict[str, list[int]] = {}
    while len(outputs) < len(jobs):
        result = manager.get_result(timeout=1)
        if result is None:
            if not manager.is_running():
                raise HeadwayError("transformers' continuous batching failed: it stopped")
        elif result.error:
            raise HeadwayError(f"transformers' continuous batching failed: {result.error}")
        elif result.is_finished():
            outputs[result.request_id] = result.generated_tokens
    return [outputs[request_id] for request_id in request_ids]


@contextmanager
def llama_server(command: list[str], batch: int, kv_tokens: int) -> Iterator[Generate]:
    """Starts llama.cpp's server on a free loopback port."""
    port = _free_port()
    flags = {
        "--host": LOOPBACK,
        "--port": port,
        "--parallel": batch,
        "--ctx-size": kv_tokens + 256 * batch,
        "--threads": torch.get_num_threads(),
        "--cache-ram": 0,
    }
    words = list(command)
    for flag, value in flags.items():
        words += [flag, str(value)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_for_start(server, port)
            if server.poll() is not None:
                raise HeadwayError(
                    f"bench.llama_server exited with status {server.returncode}: "
                    + " ".join(command)
                )
            with ThreadPoolExecutor(batch) as clients:
                yield lambda jobs: list(clients.map(partial(_complete, port), jobs))
        finally:
            server.kill()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        _, port = probe.getsockname()
    return int(port)


def _wait_for_start(server: subprocess.Popen[bytes], port: int) -> None:
    """Returns when the server answers, has exited, or has had its time."""
    deadline = time.monotonic() + START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            if _call(port, "health"):
                return
        time.sleep(0.1)


def _complete(port: int, job: Job) -> list[int]:
    body = {
        "prompt": job.token_ids,
        "n_predict": job.output_tokens,
        "temperature": 0,
        "samplers": ["temperature"],
        "ignore_eos": True,
        "cache_prompt": False,
        "return_tokens": True,
    }
    return list(_call(port, "completion", json.dumps(body).encode())["tokens"])


def _call(port: int, route: str, body: bytes | None = None) -> Any:
    url = f"http://{LOOPBACK}:{port}/{route}"
    with _without_proxies.open(url, body, timeout=REPLY_TIMEOUT_S) as reply:
        return json.load(reply)
