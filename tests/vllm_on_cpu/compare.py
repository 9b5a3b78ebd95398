"""Serves SmolLM2-135M in vLLM 0.35 on a CPU, and compares its tokens with transformers'.

`python -m tests.vllm_on_cpu.compare` needs `pip install triton`, whose interpreter runs the kernels
of vLLM's model runner. That takes some minutes a server, so this is not among the tests.
"""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.health import wait_until_healthy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
URL = "http://127.0.0.1:8123"
PROMPT_TOKENS = [124, 122, 92, 90, 60, 58, 28, 26]  # each takes another block as it decodes
OUTPUT_TOKENS = 12
POLICIES = {
    "vLLM alone": None,
    "vllm": {"_target_": "research.policies.VLLM"},
    "sjf": {"_target_": "research.policies.SJF", "chunk_prefill": True},
}
ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # so that vLLM uses Triton though it finds no driver
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
}
FLAGS = (
    "--host 127.0.0.1 --port 8123 --dtype float32 --enforce-eager --max-model-len 160 "
    "--max-num-seqs 4 --max-num-batched-tokens 64 --block-size 32 --num-gpu-blocks-override 9 "
    "--kv-cache-memory-bytes 100000000 --worker-cls tests.vllm_on_cpu.worker.Worker "
    '--compilation-config {"custom_ops":["none"]}'
)


@contextmanager
def serving(policy):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, *FLAGS.split()]
    if policy is not None:
        config = {"policy": policy | {"max_batch_size": 4, "token_budget": 64}}
        command += ["--scheduler-cls=engines.vllm.Scheduler"]
        command += [f"--additional-config={json.dumps(config)}"]
    server = subprocess.Popen(command, env=os.environ | ENVIRONMENT, stdout=sys.stderr)
    try:
        wait_until_healthy(URL, lambda: server.poll() is None)
        yield
    finally:
        server.terminate()
        server.wait()


def complete(turn, prompt):
    """Returns when the answer came, and its tokens."""
    time.sleep(0.05 * turn)
    body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True}
    headers = {"Content-Type": "application/json"}
    answer = json.load(
        urlopen(Request(f"{URL}/v1/completions", json.dumps(body).encode(), headers))
    )
    return time.monotonic(), answer["choices"][0]["token_ids"]


def counter(name):
    lines = urlopen(f"{URL}/metrics").read().decode().splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}_total"))


def make_prompts():
    """Every other one begins with the same block."""
    text = AutoTokenizer.from_pretrained(MODEL)(Path("LICENSE").read_text()).input_ids
    prompts = []
    for index, length in enumerate(PROMPT_TOKENS):
        shared = text[:32] if index % 2 == 0 else []
        prompts.append((shared + text[40 + 5 * index :])[:length])
    return prompts


def transformers_tokens(prompts):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    outputs = [model.generate(torch.tensor([ids]), max_new_tokens=OUTPUT_TOKENS) for ids in prompts]
    return [output[0, -OUTPUT_TOKENS:].tolist() for output in outputs]


def main():
    prompts = make_prompts()
    expected = transformers_tokens(prompts)
    for name, policy in POLICIES.items():
        with serving(policy), ThreadPoolExecutor(len(prompts)) as clients:
            answers = list(clients.map(complete, range(len(prompts)), prompts))
            preemptions = counter("num_preemptions")
            hits = counter("prefix_cache_hits")
        ended, tokens = zip(*answers, strict=True)
        order = [length for _, length in sorted(zip(ended, map(len, prompts), strict=True))]
        print(f"{name}: prompts finished in the order {order}")
        print(f"  {preemptions:.0f} preemptions, {hits:.0f} cached tokens", flush=True)
        assert list(tokens) == expected


if __name__ == "__main__":
    main()
