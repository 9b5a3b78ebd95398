"""The three ways to run a workload, behind one interface."""

from contextlib import AbstractContextManager, closing
from typing import Protocol

from experiments.backends.summary import Advance
from experiments.config import Setup
from experiments.folder import Run
from research.workloads.client import Workload


class Backend(Protocol):
    def run(self, workload: Workload, advance: Advance = ...) -> Run:
        """Serves the workload under fresh policies. It may be called again with another.

        In real time, a signal to stop raises `Interrupted`, which has what took place until then.
        """

    def close(self) -> None:
        """Releases any model and workers."""


def open_backend(setup: Setup) -> AbstractContextManager[Backend]:
    """Returns the backend that `backend=` names, to be used in a `with`. Only it is imported."""
    match setup.settings.backend:
        case "engine":
            from experiments.backends.engine import EngineBackend

            return closing(EngineBackend(setup))
        case "remote":
            from experiments.backends.remote import RemoteBackend

            return closing(RemoteBackend(setup))
        case _:
            from experiments.backends.simulator import SimulatorBackend

            return closing(SimulatorBackend(setup))
