"""The policies that a command line names, when Hydra cannot take them as they are typed.

Hydra knows only presets, and only keys that the chosen preset has. A line may also name a class,
and may set a key that only some of its policies have.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ValueType
from hydra.errors import HydraException

from experiments.config.build import override_key
from experiments.config.layering import names_a_class, preset_classes
from experiments.config.plugins import has_setting
from experiments.config.presets import preset_names
from research.errors import InputError
from research.loading import load_class
from research.policy import Policy


@dataclass(frozen=True)
class Lineup:
    """It is plain data, since a launcher sends it to each job."""

    # The pluses that each `policy.KEY` was typed with, if Hydra is given two in their place.
    pluses: dict[str, str] = field(default_factory=dict)
    # The first value of each of those keys that some policy has.
    first_values: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def of(cls, words: list[str]) -> "Lineup":
        """Reads a command line, and gives Hydra a preset for each class that `policy=` names."""
        typed = {override_key(word): word for word in words if "=" in word}
        chosen = _values(typed["policy"]) if "policy" in typed else []
        classes = [name for name in chosen if names_a_class(name)]
        for name in classes:
            ConfigStore.instance().store(name, {"_target_": name}, group="policy")

        policies = _values(typed.pop("policy._target_")) if "policy._target_" in typed else chosen
        keys = [key for key in typed if key.startswith("policy.")]
        if not keys or (len(policies) < 2 and not classes):
            return cls()
        loaded = list(_loadable(policies))
        known = [key for key in keys if any(_has(policy, key) for policy in loaded)]
        return cls(
            pluses={key: typed[key].partition(key)[0] for key in keys},
            first_values={key: next(iter(_values(typed[key])), None) for key in known},
        )

    def for_hydra(self, words: list[str]) -> list[str]:
        """Returns the words with `++`, which suits a preset whether it has the key or not."""
        return _with_pluses(words, dict.fromkeys(self.pluses, "++"))

    def as_typed(self, overrides: list[str]) -> list[str]:
        return _with_pluses(overrides, self.pluses)

    def others_keys(self, target: object) -> list[str]:
        """Returns the keys that this policy lacks, and another on the line has."""
        if not self.first_values:
            return []
        policy = load_class(Policy, target, "policy")
        return [key for key in self.first_values if not _has(policy, key)]

    def are_first(self, keys: list[str], overrides: list[str]) -> bool:
        """Whether a job has the first value of each of these keys."""
        return all(f"++{key}={self.first_values[key]}" in overrides for key in keys)


def _values(word: str) -> list[str]:
    """Returns the values that an override lists, as its jobs will have them."""
    with suppress(HydraException):  # which Hydra goes on to report
        override = OverridesParser.create().parse_override(word)
        if override.value_type is ValueType.GLOB_CHOICE_SWEEP:
            return preset_names("policy")
        if not override.is_sweep_override():
            return [override.get_value_element_as_str()]
        if override.is_discrete_sweep():
            return list(override.sweep_string_iterator())
    return []


def _loadable(policies: list[str]) -> Iterable[type[Policy]]:
    for name in policies:
        with suppress(InputError):  # which its own jobs report
            yield preset_classes().get(name) or load_class(Policy, name, "policy")


def _has(policy: type[Policy], key: str) -> bool:
    return has_setting(policy, key.split(".")[1])


def _with_pluses(words: list[str], pluses: dict[str, str]) -> list[str]:
    rewritten = []
    for word in words:
        key = override_key(word)
        rewritten.append(pluses[key] + word.lstrip("+") if key in pluses else word)
    return rewritten
