"""A measured run, with the settings under which the simulator should repeat it."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from experiments.backends.simulator import SimulatorBackend
from experiments.config import Setup
from research.errors import InputError
from research.results.history import Table
from research.results.tables import Results
from research.workloads.client import Workload
from simulator.cost.profile import Profile

METRICS = ("ttft_s", "tpot_s", "e2e_s")
# Where more of a run's requests than this look alike, so may those of another run.
MOST_ALIKE = 0.01
FEWEST_SHARED = 3  # requests, for two runs to overlap by more than chance


@dataclass(frozen=True)
class Measurement:
    name: str
    setup: Setup
    workload: Workload
    # Each metric of each request, NaN where it did not finish; or one mean, if no more is known.
    measured: Table
    group: str = ""  # of runs that give only means, and are scored together
    from_queue: bool = False  # timed from inside the server, so without its front end
    known_load: bool = False  # a NaN is a request that ran untimed, as in a warm-up, and no failure
    lost: int = 0  # requests that did not finish, and that the workload lacks

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the run, so that a profile can say which ones it was fitted to."""
        metric = "e2e_s" if np.isnan(self.measured["ttft_s"]).all() else "ttft_s"
        digest = hashlib.sha256(np.round(self.measured[metric], 6).astype("<f8").tobytes())
        if self.group:  # one mean is too little to tell runs apart
            digest.update(self.name.encode())
        return digest.hexdigest()[:12]

    @cached_property
    def request_marks(self) -> list[str]:
        """Identifies each request, even in a log that was cut or sorted. Some have no mark: ""."""
        marks = [""] * len(self.measured["e2e_s"])
        if self.group:
            return marks
        finished = np.flatnonzero(self.measured["e2e_s"] > 0)
        for row in finished:
            latencies = [f"{self.measured[name][row]:.6f}" for name in ("ttft_s", "e2e_s")]
            text = f"{self.workload.jobs[row].prompt_tokens} {latencies}"
            marks[row] = hashlib.sha256(text.encode()).hexdigest()[:12]
        are_distinct = len(set(marks) - {""}) >= (1 - MOST_ALIKE) * len(finished)
        return marks if are_distinct else [""] * len(marks)

    def has_some_of(self, marks: Iterable[str]) -> bool:
        return len(set(self.request_marks).intersection(marks) - {""}) >= FEWEST_SHARED

    def was_fitted_by(self, profile: Profile) -> bool:
        """Whether any of it is behind the profile's constants."""
        marks = profile.correction.fitted_requests if profile.correction else []
        return self.fingerprint in profile.fitted_runs or self.has_some_of(marks)

    def profile(self) -> Profile:
        """Returns the profile that its settings name."""
        profile = SimulatorBackend(self.setup).profile
        if profile is None:
            raise InputError("hardware=constant has no profile to compare or fit")
        return profile

    def predict(self, profile: Profile) -> Table:
        """Simulates the run with this profile, and returns each request's metrics."""
        return finished_only(self.simulate(profile).requests)

    def simulate(self, profile: Profile) -> Results:
        if self.from_queue:
            overheads = replace(profile.overheads, frontend_s=0, frontend_token_s=0)
            profile = replace(profile, overheads=overheads)
        return SimulatorBackend(self.setup, profile).simulate(self.workload)


def finished_only(requests: Table) -> Table:
    """Returns the metrics' columns, with NaN for each request that did not finish."""
    finished = requests["status"] == "finished"
    return {name: np.where(finished, requests[name], np.nan) for name in METRICS}


def mean_latencies(ttft_ms: str, tpot_ms: str, output_tokens: int) -> Table:
    """Returns the metrics' columns for a run of which a table gives only two means."""
    ttft_s = np.array([float(ttft_ms) / 1e3])
    tpot_s = np.array([float(tpot_ms) / 1e3])
    return {"ttft_s": ttft_s, "tpot_s": tpot_s, "e2e_s": ttft_s + tpot_s * (output_tokens - 1)}


def latencies(ttft_s: Any, e2e_s: Any, output_tokens: Any) -> Table:
    """Returns the metrics' columns, with TPOT worked out. It is NaN for an output of one token."""
    gaps = np.where(output_tokens > 1, output_tokens - 1, np.nan)
    return {"ttft_s": ttft_s, "tpot_s": (e2e_s - ttft_s) / gaps, "e2e_s": e2e_s}
