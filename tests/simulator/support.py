from dataclasses import replace
from pathlib import Path

import yaml

import conf
from research.models.shape import ModelShape
from simulator.cost.hardware import GPU
from simulator.cost.profile import Overheads, Profile
from simulator.cost.step import CostModel

CONF = Path(conf.__file__).parent


def model(name="llama3_8b"):
    return ModelShape.from_config(
        yaml.safe_load((CONF / "model" / f"{name}.yaml").read_text())["config"]
    )


def gpu(name="h100", **changes):
    fields = yaml.safe_load((CONF / "hardware" / f"{name}.yaml").read_text())
    return GPU(**{key: value for key, value in fields.items() if key != "defaults"} | changes)


def h100():
    return CostModel(Profile.load("h100"), gpu(), model())


def kernels_only(name, shape=None, **changes):
    return CostModel(
        replace(Profile.load(name), overheads=Overheads()), gpu(name, **changes), shape or model()
    )
