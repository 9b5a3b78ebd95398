"""Times vLLM's scheduler with and without the plug-in: `python -m tests.in_vllm.overhead`.

Both run the same steps, under `policy=vllm`, with a fixed number of clients. Only the scheduler's
own calls are timed, and the two take turns so that they meet the same machine.
"""

import gc
import random
import time
from statistics import median

from tests.in_vllm.rig import Server, job_of, preset

ROUNDS = 5
TIMED = ("add_request", "schedule", "update_from_output")


def seconds_per_step(policy, running):
    server = Server(
        policy, blocks=100_000, max_model_len=2048, max_num_seqs=running, async_scheduling=True
    )
    server.engine.model_executor.checks_slots = False
    spent = []

    def timed(method):
        def call(*args):
            began = time.perf_counter()
            result = method(*args)
            spent.append(time.perf_counter() - began)
            return result

        return call

    for name in TIMED:
        setattr(server.scheduler, name, timed(getattr(server.scheduler, name)))
    rng = random.Random(0)
    lengths = [(rng.randint(100, 900), rng.randint(100, 300)) for _ in range(4 * running)]
    server.run([job_of(f"r{index}", *each) for index, each in enumerate(lengths)])
    return sum(spent) / len(server.batches)


def main():
    gc.freeze()  # as vLLM does
    for running in (16, 256):
        policy = preset("VLLM", max_batch_size=running)
        pairs = [
            (seconds_per_step(None, running), seconds_per_step(policy, running))
            for _ in range(ROUNDS)
        ]
        alone_ms = median(alone for alone, _ in pairs) * 1e3
        ratio = median(ours / alone for alone, ours in pairs)
        print(
            f"{running:5} seats: vLLM alone {alone_ms:.3f} ms a step; with the plug-in {ratio:.2f}x"
        )


if __name__ == "__main__":
    main()
