import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.composing import parse_presets_once

for variable in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[variable]  # or a developer's own would send the tests' runs online
os.environ["WANDB_ERROR_REPORTING"] = "false"
# Test processes share the cores, so idle threads must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(100_000)  # or it scans torch's and numba's objects over and over
parse_presets_once()
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers end together, on short ones."""
    items.sort(key=lambda item: item.path.name not in ("test_cluster.py", "test_properties.py"))


def pytest_collection_finish():
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks at exit


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("HEADWAY_DATA"):
        pytest.skip("HEADWAY_DATA is unset: it names the folder of public traces and measurements")
    return Path(os.environ["HEADWAY_DATA"]).resolve()
