"""`backend=engine`: a real model on this machine."""

from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from experiments.backends.interrupted import Interrupted, part_sent
from experiments.backends.simulator import read_gpu
from experiments.backends.summary import Advance, no_progress_bar, summarize_run
from experiments.config import Setup, unused
from experiments.config.settings import LocalHardware
from experiments.folder import Run
from research.core import Record
from research.costs import Costs
from research.errors import InputError
from research.results.tables import Results
from research.workloads.client import Workload
from simulator.cost.profile import Profile
from simulator.cost.step import CostModel

if TYPE_CHECKING:
    from engines.executor.deployment import Devices
    from engines.models.text import Tokenizer


def require_engine() -> None:
    """Raises an `InputError` unless the engine's libraries are installed."""
    if not all(map(find_spec, ("torch", "safetensors", "psutil"))):
        raise InputError(
            'backend=engine needs the `engine` extra: `make engine`, or pip install ".[engine]"'
        )


class EngineBackend:
    """Loads the model once, and serves any number of workloads with it."""

    def __init__(self, setup: Setup) -> None:
        require_engine()
        self._setup = setup
        self.profile: Profile | None = None  # that gives policies their estimates
        profiled_costs: Costs | None = None
        hardware = setup.settings.hardware
        if isinstance(hardware, LocalHardware) and hardware.profile:
            gpu, self.profile = read_gpu(hardware)
            profiled_costs = CostModel(self.profile, gpu, setup.shape)
        self.devices = _deploy(setup)
        setup.notice_unused(unused.in_engine(self.devices.about))
        self.costs = profiled_costs or self.devices.roofline  # what policies estimate with
        self.peak = self.devices.peak

    def tokenizer(self) -> "Tokenizer | None":
        """Returns None if the model has no tokenizer and none was named: token ids need none."""
        try:
            return self._setup.tokenizer
        except InputError:
            if self._setup.settings.model.tokenizer:
                raise
            return None

    def run(self, workload: Workload, advance: Advance = no_progress_bar) -> Run:
        from engines.clients.local import play
        from engines.runtime.realtime import Interruption

        settings = self._setup.settings
        tokenizer = None
        if settings.model.weights != "random" or any(job.stop_at_eos for job in workload.jobs):
            tokenizer = self.tokenizer()
        interruption = Interruption()
        record, texts = play(
            self.devices,
            workload,
            self._setup.fleet(),
            costs=self.costs,
            seed=settings.seed,
            tokenizer=tokenizer,
            progress=advance,
            interruption=interruption,
        )
        sent = part_sent(workload, record.jobs)
        run = summarize_run(
            self._setup,
            sent,
            Results(record, sent),
            limits=self.devices.limits,
            peak=self.peak,
            about=self.about(),
        )
        run.profile = self.profile
        run.outputs = _outputs(sent, record, texts, tokenizer)
        if interruption.came:
            raise Interrupted(run, workload)
        return run

    def about(self) -> dict[str, Any]:
        """Returns this backend's own keys under a summary's `run`."""
        profile = self.profile
        about: dict[str, Any] = {
            "simulated": False,
            "engine": self.devices.about,
            "profile": None,
            "roofline": asdict(self.devices.roofline),
        }
        if profile:
            about["profile"] = {"name": profile.name, "calibrated": profile.calibrated}
        return about

    def close(self) -> None:
        self.devices.close()


def _deploy(setup: Setup) -> "Devices":
    """Loads one replica in this process, or several in worker processes."""
    from engines.executor.deployment import Deployment
    from engines.executor.workers import Workers

    settings = setup.settings
    swaps = any(policy.preemption in ("swap", "auto") for policy in setup.fleet().policies)
    if settings.cluster.size == 1:
        return Deployment(setup.checkpoint, settings.engine, settings.serving, swaps=swaps)
    return Workers(
        setup.checkpoint,
        settings.engine,
        settings.serving,
        swaps=swaps,
        prefill=settings.cluster.prefill_replicas,
        count=settings.cluster.size,
    )


def _outputs(
    workload: Workload, record: Record, texts: dict[str, str], tokenizer: "Tokenizer | None"
) -> list[dict[str, Any]]:
    """Returns the rows of outputs.jsonl. `texts` are those already decoded during the run."""
    generated = {sequence.job.id: sequence.output_ids for sequence in record.sequences}
    rows = []
    for job in workload.jobs:
        token_ids = generated[job.id]
        text = texts.get(job.id)
        if text is None and tokenizer:
            text = tokenizer.decode(token_ids)
        rows.append({"id": job.id, "token_ids": token_ids, "text": text})
    return rows
