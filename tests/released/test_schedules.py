"""The release's schedules for every preset, on one workload, with steps of 10 ms.

A schedule has a word for each request: "first token/finish/preemptions", with times in ms.
The prefix cache is off, since what it keeps is not part of the promise.
"""

import pytest

from tests.released.support import HERE, expected, read_csv, read_json, sweep

AMPLE_BLOCKS = 4000
TIGHT_BLOCKS = 220

COMMON = [
    "workload=trace",
    f"workload.path='{HERE / 'workload.csv'}'",
    "tiers=three",
    "hardware=constant",
    "kv.prefix_cache=false",
    "policy.max_batch_size=6",
]
BOTH_WAYS = "policy.preemption=recompute,swap"
PLAIN_PRESETS = (
    "chunked_prefill,dynamic,edf,fair,fcfs,length_bucketed,orca,prefill_first,priority,"
    "sequential,sjf,srpt,static"
)
SWEEPS = {
    "ample": [
        f"policy={PLAIN_PRESETS}",
        f"kv.blocks={AMPLE_BLOCKS}",
        "policy.preemption=recompute",
    ],
    "tight": [f"policy={PLAIN_PRESETS}", f"kv.blocks={TIGHT_BLOCKS}", BOTH_WAYS],
    "mlfq": [
        "policy=mlfq",
        "policy.starvation_s=0.3",
        f"kv.blocks={AMPLE_BLOCKS},{TIGHT_BLOCKS}",
        BOTH_WAYS,
    ],
    # When it plans ahead or runs out of blocks, this preset answers to vLLM and not to the release.
    "vllm": [
        "policy=vllm",
        "policy.plan_ahead=false",
        "policy.token_budget=1024",
        f"kv.blocks={AMPLE_BLOCKS}",
    ],
}


def word(request):
    if request["status"] != "finished":
        return request["status"]
    first_token_ms = round(float(request["first_token_s"]) * 1000)
    finished_ms = round(float(request["finished_s"]) * 1000)
    return f"{first_token_ms}/{finished_ms}/{request['preemptions']}"


def schedules(name, folder):
    """Runs one of `SWEEPS`, and returns the schedule of each of its runs."""
    found = {}
    for run in sweep(folder, *COMMON, *SWEEPS[name]):
        summary = read_json(run / "summary.json")
        preset = summary["run"]["labels"]["policy"]
        blocks = summary["config"]["kv"]["blocks"]
        preemption = summary["config"]["policy"]["preemption"]
        requests = sorted(read_csv(run / "requests.csv"), key=lambda request: int(request["id"]))
        found[f"{preset}, {blocks} blocks, {preemption}"] = " ".join(map(word, requests))
    return found


@pytest.mark.parametrize("name", SWEEPS)
def test_the_presets_schedule_as_released(name, tmp_path):
    released = expected("schedules")[name]
    current = schedules(name, tmp_path)
    assert list(current) == list(released)
    changed = [case for case in released if current[case] != released[case]]
    for case in changed:
        assert current[case].split() == released[case].split(), f"the first of {changed}"
