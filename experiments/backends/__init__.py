"""The three ways to run a workload, behind one interface."""

from contextlib import AbstractContextManager, closing
from typing import Literal, Protocol

from experiments.backends.engine import EngineBackend
from experiments.backends.remote import RemoteBackend
from experiments.backends.run import Progress, Run
from experiments.backends.simulator import SimulatorBackend
from experiments.config import Setup
from research.settings import check
from research.workloads.client import Workload


class Backend(Protocol):
    def run(self, workload: Workload, progress: Progress = ...) -> Run: ...
    def close(self) -> None: ...


def open_backend(setup: Setup) -> AbstractContextManager[Backend]:
    check("backend.name", setup.backend, Literal["simulator", "engine", "remote"])
    kinds = {"simulator": SimulatorBackend, "engine": EngineBackend, "remote": RemoteBackend}
    backend: Backend = kinds[setup.backend](setup)
    return closing(backend)
