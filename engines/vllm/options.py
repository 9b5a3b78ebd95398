"""Headway's keys in vLLM's `--additional-config`."""

from dataclasses import dataclass
from typing import Any, Self

from research.errors import InputError
from research.loading import construct, load_class, without_open_keys
from research.policy import Policy
from research.settings import Natural, check
from research.workloads.job import Tier, read_tiers

KEYS = ("policy", "profile", "tiers", "slo", "seed")
# A simulation's, which only Hydra can read from conf/config.yaml. A test keeps the two alike.
SLO = {"ttft_s": 1.0, "tpot_s": 0.05, "e2e_s": None}
EXAMPLE = """--additional-config '{"policy": {"_target_": "research.policies.SJF"}}'"""


@dataclass(frozen=True)
class Options:
    policy: Policy
    given: dict[str, Any]  # those of the policy's settings that the user set
    profile: str | None
    tiers: dict[str, Tier]
    seed: int
    other_keys: list[str]  # vLLM's other plug-ins read the same mapping

    @classmethod
    def read(cls, config: Any) -> Self:
        """Raises an `InputError` that names the first key that is wrong."""
        if not isinstance(config, dict) or "policy" not in config:
            raise InputError(f"engines.vllm.Scheduler needs a policy, such as {EXAMPLE}")
        if not isinstance(config["policy"], dict):
            raise InputError(f"policy must be a mapping that names a class, such as {EXAMPLE}")
        given = without_open_keys(config["policy"])
        policy_class = load_class(Policy, given.pop("_target_", None), "policy")

        profile = config.get("profile")
        slo = config.get("slo", {})
        tiers = config.get("tiers", {})
        seed = config.get("seed", 0)
        check("profile", profile, str | None)
        check("slo", slo, dict)
        check("tiers", tiers, dict)
        check("seed", seed, Natural)
        limits = {name: slo.get(name, default) for name, default in SLO.items()}
        for name, limit in limits.items():
            check(f"slo.{name}", limit, Tier.__annotations__[name])
        other_keys = [key for key in config if key not in KEYS]
        other_keys += [f"slo.{key}" for key in slo if key not in SLO]

        return cls(
            policy=construct(policy_class, given, "policy"),
            given=given,
            profile=profile,
            tiers=read_tiers({"default": {}} | tiers, limits),
            seed=seed,
            other_keys=other_keys,
        )
