"""Headway's own server, as a child process on loopback."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from experiments.config import Setup
from experiments.config.compose import compose_setup
from research.errors import HeadwayError

API_KEY_ENV = "HEADWAY_API_KEY"
SERVED_KEYS = ("seed", "model", "hardware", "backend", "policy", "kv", "admission", "speculation")
READY = re.compile(r"^Serving .* at (http://\S+/v1)$", re.MULTILINE)
STOP_TIMEOUT_S = 60  # for it to write what it served, before it is killed
PR_SET_PDEATHSIG = 1  # of Linux's prctl


@contextmanager
def headway_server(setup: Setup, folder: Path) -> Iterator[str]:
    """Serves the setup's model and policy during the block, and yields the URL.

    `folder` gets the server's config, its log, and the run that it served.
    """
    folder = folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    OmegaConf.save(_config(setup, folder / "run"), folder / "server.yaml")
    command = [sys.executable, "-m", "experiments.serve"]
    command += ["--config-dir", str(folder), "--config-name", "server"]
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its own children can be ended with it
            preexec_fn=_end_with_parent if sys.platform == "linux" else None,
        )
    try:
        yield _wait_for_url(server, log)
    finally:
        _stop(server)


def _config(setup: Setup, run_folder: Path) -> dict[str, Any]:
    """The whole config, and not the overrides, since those may name presets that it cannot find."""
    overrides = [
        "server.host=127.0.0.1",
        "server.port=0",
        f"server.api_key_env={API_KEY_ENV}",
        "server.drain_s=1",
        "report=false",
        "wandb.mode=disabled",
    ]
    config = compose_setup(overrides, command="serve").settings.config
    served = {key: setup.settings.config[key] for key in SERVED_KEYS}
    hydra = {"run": {"dir": str(run_folder)}, "job": {"chdir": False}}
    without_logs = [
        {"override hydra/job_logging": "none"},
        {"override hydra/hydra_logging": "none"},
    ]
    return config | served | {"hydra": hydra, "defaults": ["_self_", *without_logs]}


def _end_with_parent() -> None:
    """Even a benchmark that is killed outright must not leave a model on the GPU."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)


def _wait_for_url(server: subprocess.Popen[bytes], log: Path) -> str:
    """There is no time limit, since the server may be downloading its model."""
    while server.poll() is None:
        ready = READY.search(log.read_text(errors="replace"))
        if ready:
            return ready[1]
        time.sleep(0.1)
    _, _, last_line = log.read_text(errors="replace").strip().rpartition("\n")
    raise HeadwayError(f"Headway's server did not start. {log} ends with: {last_line}")


def _stop(server: subprocess.Popen[bytes]) -> None:
    try:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(STOP_TIMEOUT_S)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
