"""What runs inside a worker process. `Workers` calls these functions from the parent."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from engines.executor.deployment import Deployment
from engines.executor.step_input import StepInput, StepOutput
from engines.models.checkpoint import Checkpoint
from engines.settings import EngineSettings
from engines.signals import STOP_SIGNALS
from research.cluster.settings import ServingSettings

T = TypeVar("T")

_deployment: Deployment
_results: Connection


def start(cores: list[int], results: Connection) -> None:
    """Pins this process to `cores`, if there are any, and ties its life to its parent's."""
    global _results
    _results = results
    # These signals reach a whole process group, and the parent may want to drain.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def load(
    checkpoint: Checkpoint, settings: EngineSettings, serving: ServingSettings, swaps: bool
) -> None:
    """Makes this worker's `Deployment`, which `read` and `call` need."""
    global _deployment
    _deployment = Deployment(checkpoint, settings, serving, swaps=swaps)


def read(name: str) -> Any:
    """Returns an attribute of this worker's `Deployment`."""
    return getattr(_deployment, name)


def call(function: Callable[..., T], *args: Any) -> T:
    """Returns `function(runner, *args)`, run on the model's thread."""
    return _deployment.call(function, _deployment.runner, *args)


def launch(step: StepInput) -> None:
    """Queues a step. Its output or its error is sent to the parent when it has run."""
    _deployment.launch(0, step).add_done_callback(_send_result)


def _send_result(stepped: Future[StepOutput]) -> None:
    error = stepped.exception()
    if error is None:
        _results.send(stepped.result())
        return
    # As plain text, since an error that could not be pickled would leave the parent waiting.
    plain = RuntimeError(f"{type(error).__name__}: {error}")
    plain.add_note("".join(traceback.format_exception(error)))
    _results.send(plain)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
