"""Where a policy's settings come from, and what is stored of them."""

import json
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace

import pytest

from experiments.config import validate_config
from experiments.config.compose import compose_setup
from research import InputError, Policy, __version__
from research.policies import MLFQ, VLLM, ChunkedPrefill
from tests.experiments.support import QUIET, command, read, simulate
from tests.support import PRESETS


class Plain(Policy):
    pass


class Opinionated(Policy):
    max_batch_size = 3
    token_budget = 64
    plan_ahead = False


class OwnOrderHook(Policy):
    def order(self):
        return "mine"


class OwnConstructor(Policy):
    def __init__(self, order="lifo"):
        self.direction = order
        self.plan_ahead = True


def target(cls):
    return f"policy._target_={cls.__module__}.{cls.__name__}"


def stored_policy(*overrides):
    return compose_setup(list(overrides)).settings.config["policy"]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_stores_its_classs_values(preset):
    stored = stored_policy(f"policy={preset}")
    del stored["_target_"]
    defaults = {key: getattr(PRESETS[preset], key) for key in stored}
    assert json.dumps(stored) == json.dumps(defaults)
    assert "plan_ahead" in stored


def test_a_preset_follows_a_change_in_its_class(monkeypatch):
    monkeypatch.setattr(ChunkedPrefill, "token_budget", 77)
    assert compose_setup([]).policy().token_budget == 77


@pytest.mark.parametrize("plus", ["", "+"])
@pytest.mark.parametrize("preset, value", [("fcfs", True), ("vllm", False)])
def test_plan_ahead_is_set_with_or_without_a_plus(preset, value, plus):
    setup = compose_setup([f"policy={preset}", f"{plus}policy.plan_ahead={value}"])
    assert setup.policy().plan_ahead is value


def test_null_turns_off_a_setting_that_the_class_turns_on(monkeypatch):
    monkeypatch.setattr(MLFQ, "starvation_s", 3.0)
    settings = compose_setup(["policy=mlfq", "policy.starvation_s=null"]).settings
    assert settings.policy.make().starvation_s is None
    assert validate_config(settings.config).policy.make().starvation_s is None


@pytest.mark.parametrize("preset", PRESETS)
def test_a_built_in_class_gets_its_own_preset_and_not_the_chosen_ones(preset):
    others = ["hardware=a100", "policy.preemption=swap"]
    by_class = compose_setup(
        [f"policy._target_=research.policies.{PRESETS[preset].__name__}", *others]
    )
    by_name = compose_setup([f"policy={preset}", *others])
    assert by_class.settings == by_name.settings
    assert by_class.labels == by_name.labels


@pytest.mark.parametrize(
    "by_class, by_name",
    [
        ("policy=vllm policy._target_=research.policies.FCFS", "policy=fcfs"),
        ("policy=sjf policy._target_=research.policies.fcfs.FCFS", "policy=fcfs"),
        (
            "policy._target_=research.policies.SJF +policy.predictor=oracle",
            "policy=sjf policy.predictor=oracle",
        ),
        (
            "experiment=padding policy._target_=research.policies.FCFS",
            "experiment=padding policy=fcfs",
        ),
        (
            "experiment=starvation policy._target_=research.policies.Fair",
            "experiment=starvation policy=fair",
        ),
    ],
)
def test_a_built_in_class_keeps_what_was_set_for_the_run(by_class, by_name):
    assert stored_policy(*by_class.split()) == stored_policy(*by_name.split())


def test_a_built_in_class_refuses_a_key_of_the_preset_that_it_replaces():
    with pytest.raises(InputError, match=r"policy\.predictor is not a setting"):
        stored_policy("policy=sjf", "policy.predictor=oracle", target(ChunkedPrefill))


def test_a_built_in_class_runs_as_its_preset_beside_a_users_class(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from research import Policy\nclass Mine(Policy):\n    crowd = 5\n"
    )
    small = ["workload.requests=20", *QUIET]
    swept = "policy._target_=research.policies.FCFS,mine.Mine"
    process = command("run", tmp_path, "-m", swept, *small)
    (tmp_path / "out").rename(tmp_path / "sweep")
    command("run", tmp_path, "policy=fcfs", *small)
    assert read(tmp_path / "sweep/0/requests.csv") == read(tmp_path / "out/requests.csv")

    (in_force,) = [line for line in process.stdout.splitlines() if line.startswith("Mine: ")]
    assert {"token_budget=512", "plan_ahead=False", "crowd=5"} <= set(in_force.split())


def test_a_users_class_takes_the_command_line_then_its_own_values_then_the_preset():
    policy = compose_setup([target(Opinionated), "policy.token_budget=32"]).policy()
    assert policy.token_budget == 32
    assert policy.max_batch_size == 3
    assert policy.chunk_prefill


def test_a_users_class_over_vllm_plans_ahead_unless_it_says_not_to():
    assert stored_policy("policy=vllm", target(Plain))["plan_ahead"] is True
    assert stored_policy("policy=vllm", target(Plain))["token_budget"] == VLLM.token_budget
    assert stored_policy("policy=vllm", target(Opinionated))["plan_ahead"] is False


def test_keys_that_presets_leave_open_do_not_overwrite_a_users_own():
    assert compose_setup(["policy=vllm", target(OwnOrderHook)]).policy().order() == "mine"
    assert compose_setup([target(OwnConstructor)]).policy().plan_ahead
    over_vllm = ["policy=vllm", target(OwnConstructor)]
    assert compose_setup(over_vllm).policy().direction == "lifo"
    assert compose_setup([*over_vllm, "+policy.order=fifo"]).policy().direction == "fifo"


def test_settings_are_frozen_and_a_stored_config_gives_them_again():
    overrides = ["policy=vllm", "tiers=three", "cluster.prefill_replicas=1", "experiment=padding"]
    settings = compose_setup(overrides).settings
    with pytest.raises(FrozenInstanceError):
        settings.seed = 1
    again = validate_config(json.loads(json.dumps(settings.config)))
    assert vars(again.policy.make()).items() >= vars(settings.policy.make()).items()
    assert (
        replace(again, policy=settings.policy, prefill_policy=settings.prefill_policy) == settings
    )


def test_importing_the_config_loads_no_hydra_and_leaves_the_collector_alone():
    script = (
        "import gc, sys; before = gc.get_threshold(); import experiments.backends; "
        "assert gc.get_threshold() == before; assert not {'hydra', 'omegaconf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_file_that_a_users_policy_leaves_open_is_flushed_at_exit(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from research import Policy\n"
        "class Logging(Policy):\n"
        "    def start(self):\n"
        "        self._log = open('ended.txt', 'w')\n"
        "    def on_end(self, request, now):\n"
        "        print(request.id, file=self._log)\n"
        "    def __del__(self):\n"
        "        if hasattr(self, '_log'):\n"
        "            self._log.close()\n"
    )
    command("run", tmp_path, "policy._target_=mine.Logging", "workload.requests=5", *QUIET)
    assert len((tmp_path / "ended.txt").read_text().split()) == 5


def test_max_context_tokens_rejects_or_clips_what_is_longer():
    fixed = ["workload=fixed", "workload.requests=2"]  # of 256 + 128 tokens
    assert simulate(*fixed, "model.max_context_tokens=384").summary["requests"]["finished"] == 2

    rejected = simulate(*fixed, "model.max_context_tokens=383").results.requests
    assert list(rejected["status"]) == ["rejected"] * 2
    assert "model.max_context_tokens" in rejected["reason"][0]

    clipped = simulate(*fixed, "model.max_context_tokens=300", "workload.clip=true").summary
    assert clipped["tokens"]["prompt"] + clipped["tokens"]["output"] == 2 * 300

    with pytest.raises(InputError, match="at most the model's context of 131,072"):
        simulate(*fixed, "model.max_context_tokens=131073")


def test_a_run_records_the_version_and_a_hash_of_the_users_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "hashed.py").write_text("from hashed_base import Base\nclass Mine(Base): pass\n")

    def hash_with_base(body):
        source = f"from research import Policy\nclass Base(Policy): {body}\n"
        (tmp_path / "hashed_base.py").write_text(source)
        about = simulate("policy._target_=hashed.Mine", "workload.requests=1").summary["run"]
        del sys.modules["hashed"], sys.modules["hashed_base"]
        return about["policy_hash"]

    assert hash_with_base("pass") == hash_with_base("pass") != hash_with_base("crowd = 5")
    built_in = simulate("workload.requests=1").summary["run"]
    assert built_in["version"] == __version__
    assert built_in["policy_hash"] is None
    assert built_in["router_hash"] is None
