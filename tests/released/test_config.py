"""The commands, their presets and their keys, composed as the command line composes them."""

import io
import json
import runpy
import sys
from contextlib import redirect_stdout, suppress
from unittest.mock import patch

import pytest
from omegaconf import OmegaConf

from tests.released.support import expected, flatten, read_json, sweep

# Other tests import the commands that these run as `__main__`.
pytestmark = pytest.mark.filterwarnings("ignore:.* found in sys.modules:RuntimeWarning")

KEYS = expected("keys")
PRESETS = expected("policy_presets")

# No released preset had these keys, so they took a `+`.
ADDED = {
    "policy.pause_displaced": True,
    "policy.rerank_every_s": 0.5,
    "policy.padded": False,
    "tiers.gold.share": 0.5,
    "workload.tenants.a": 2,
    "cluster.router.slack_requests": 2,
    "cluster.prefill_policy.pause_displaced": True,
}
SMALL_CLUSTER = [
    "workload.requests=2",
    "workload.length_scale=0.02",
    "cluster.prefill_replicas=1",
    "cluster.router._target_=prefix",
]


def compose(command, overrides):
    """Returns the config that the command prints. It runs in this process, which is faster."""
    printed = io.StringIO()
    line = [command, *overrides, "--cfg", "job", "--resolve"]
    with patch.object(sys, "argv", line), redirect_stdout(printed), suppress(SystemExit):
        runpy.run_module(f"experiments.{command}", run_name="__main__")
    assert printed.getvalue(), "the command refused its overrides"
    return OmegaConf.to_container(OmegaConf.create(printed.getvalue()))


def as_overrides(values, prefix=""):
    return [f"{prefix}{key}={json.dumps(value)}" for key, value in values.items()]


@pytest.mark.parametrize("line", KEYS)
def test_every_key_is_set_without_a_plus(line):
    command, *presets = line.split()
    config = flatten(compose(command, presets + as_overrides(KEYS[line])))
    scalars = {key: value for key, value in KEYS[line].items() if value != {}}
    assert {key: config[key] for key in scalars} == scalars


def test_every_preset_keeps_its_values_and_takes_the_keys_that_needed_a_plus(tmp_path):
    runs = sweep(tmp_path, f"policy={','.join(PRESETS)}", *SMALL_CLUSTER, *as_overrides(ADDED, "+"))
    for preset, run in zip(PRESETS, runs, strict=True):
        released = PRESETS[preset] | ADDED
        if preset == "mlfq":  # free to follow its paper, which swaps and promotes
            del released["policy.preemption"], released["policy.starvation_s"]
        config = flatten(read_json(run / "summary.json")["config"])
        assert {key: config[key] for key in released} == released


@pytest.mark.parametrize("preset", [preset for preset in PRESETS if preset != "vllm"])
def test_plan_ahead_takes_a_plus(preset):
    config = compose("run", [f"policy={preset}", "+policy.plan_ahead=true"])
    assert config["policy"]["plan_ahead"] is True


def test_a_whole_dict_takes_a_plus():
    overrides = [
        "workload=trace",
        "workload.path=log.csv",
        "+workload.columns={arrival_s:ts}",
        "+workload.tenants={a:1,b:2}",
        "+tiers.gold={share:0.1,priority:-1,ttft_s:0.3}",
    ]
    config = compose("run", overrides)
    assert config["workload"]["columns"] == {"arrival_s": "ts"}
    assert config["workload"]["tenants"] == {"a": 1, "b": 2}
    assert config["tiers"]["gold"] == {"share": 0.1, "priority": -1, "ttft_s": 0.3}


def test_every_router_keeps_its_name(tmp_path):
    routers = ["round_robin", "least_loaded", "power_of_two", "prefix"]
    overrides = ["workload.requests=2", "cluster.replicas=2", f"cluster.router={','.join(routers)}"]
    assert len(sweep(tmp_path, *overrides)) == len(routers)
