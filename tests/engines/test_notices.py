"""A `backend.*` key that the chosen device or kernels have no use for is named."""

from contextlib import closing

import pytest

from experiments.backends.engine import EngineBackend
from experiments.config.compose import compose_setup
from tests.experiments.test_unused import named

GIVEN = ["backend.cuda_graphs=false", "backend.cudnn=false", "backend.narrow_weights=false"]


@pytest.mark.parametrize(
    "kernels, used", [("auto", {"backend.narrow_weights"}), ("reference", set())]
)
def test_keys_for_other_kernels_or_a_gpu_are_named(tiny, monkeypatch, kernels, used):
    monkeypatch.setattr("engines.executor.deployment.probe_peak", lambda model: None)
    _, folder = tiny()
    given = [*GIVEN, "backend.memory_utilization=0.5"]
    engine = ["backend=engine", "backend.device=cpu", f"backend.kernels={kernels}"]
    setup = compose_setup([*engine, f"model.path={folder}", *given])
    with closing(EngineBackend(setup)):
        assert named(setup) == {override.partition("=")[0] for override in given} - used


def test_a_share_of_memory_is_named_beside_a_number_of_blocks():
    setup = compose_setup(["backend=engine", "kv.blocks=9", "backend.memory_utilization=0.5"])
    assert named(setup) == {"backend.memory_utilization"}
