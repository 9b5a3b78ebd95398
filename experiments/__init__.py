"""`simulate()` and `load()`, which are in `api.py`, and the commands.

Each command is a file here, run as `python -m experiments.NAME`, through `cli.py`.

config/      checks a config, and builds what it describes
backends/    runs a workload on the simulator, the engine or a remote server
folder/      writes a run's files, and reads them back
reports/     shows them: in the terminal, as HTML and in W&B
accuracy/    sets prediction beside measurement, for `calibrate` and `validate`
planning/    searches for a rate or a fleet, for `capacity` and `plan`
benchmarks/  times the engine and the simulator beside their peers, for `bench`
"""

import gc
import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from experiments.api import Result, load, simulate

__all__ = ["Result", "load", "simulate"]


def __getattr__(name: str) -> Any:
    """Imports the API when it is first asked for, since the commands do not need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("experiments.api"), name)


def collect_garbage_rarely() -> None:
    """Stops the collector from scanning, over and over, the millions of objects of a run."""
    gc.set_threshold(1_000_000, 50, 100)


def _load_numpy_with_one_thread() -> None:
    """Its BLAS starts a thread for each core as it loads. They spin, and no command needs them.

    The variable is set only meanwhile, so torch and the processes that follow do not see it.
    """
    if os.environ.keys() & {"OPENBLAS_NUM_THREADS", "GOTO_NUM_THREADS", "OMP_NUM_THREADS"}:
        return
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    try:
        import_module("numpy")
    finally:
        del os.environ["OPENBLAS_NUM_THREADS"]


# These must precede a command's imports, which only this file does. A program that imports the
# package keeps its own settings: argv is "-m" only while Python locates a module.
if sys.argv[:1] == ["-m"] and any(word.startswith("experiments.") for word in sys.orig_argv):
    collect_garbage_rarely()
    _load_numpy_with_one_thread()
    # Arrow's own allocator would not reuse the memory that numpy has freed.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
