"""The presets, and a notation for small cases.

`A(4,5)@1` has prompt 4 and output 5, and arrives just before step 1.
"""

import re
from importlib import import_module
from pathlib import Path

import yaml

import conf
from research.checking.harness import STEP_NS, Case, run_case
from research.core import Limits
from research.workloads.job import Job

PRESET_FILES = {
    path.stem: yaml.safe_load(path.read_text())
    for path in sorted(Path(conf.__file__).parent.glob("policy/*.yaml"))
}
PRESETS = {
    name: getattr(import_module("research.policies"), values["_target_"].rpartition(".")[2])
    for name, values in PRESET_FILES.items()
}
PREEMPTIONS = ("recompute", "swap", "auto", "drop")


def jobs(text, **changes):
    """Prompts are distinct. `changes` maps an id to more of its fields."""
    made = []
    for name, prompt, output, step in re.findall(r"(\w+)\((\d+),(\d+)\)(?:@(\d+))?", text):
        fields = {
            "token_ids": tuple(1000 * (len(made) + 1) + i for i in range(int(prompt)))
        } | changes.get(name, {})
        made.append(Job(name, int(prompt), int(output), int(step or 0) * STEP_NS, **fields))
    return made


def run(policy, workload, *, K=4, N=2000, cache=False, **limits):
    """On the fake model, with every invariant checked after every step."""
    workload = jobs(workload) if isinstance(workload, str) else workload
    return run_case(
        policy, Case(workload, Limits(blocks=N, block_size=K, prefix_cache=cache, **limits))
    )


def by_id(record):
    return {sequence.job.id: sequence for sequence in record.sequences}
