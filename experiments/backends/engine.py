"""`backend=engine`."""

from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING

from engines.settings import EngineSettings
from experiments.backends.run import Progress, Run, summarized
from experiments.backends.simulator import read_gpu
from experiments.config import Setup
from research.costs import Costs
from research.errors import InputError
from research.results.record import Record
from research.results.tables import Results
from research.settings import build, refuse_unknown
from research.workloads.client import Workload
from simulator.cost.profile import Profile
from simulator.cost.step import CostModel

if TYPE_CHECKING:
    from engines.executor.deployment import Devices
    from engines.models.text import Tokenizer


def require_engine() -> None:
    if not all(map(find_spec, ("torch", "safetensors", "psutil"))):
        raise InputError(
            'backend=engine needs the `engine` extra: `make engine`, or pip install ".[engine]"'
        )


def engine_settings(setup: Setup) -> EngineSettings:
    return build(EngineSettings, setup.backend_keys, "backend")


class EngineBackend:
    def __init__(self, setup: Setup) -> None:
        require_engine()
        self._setup, settings = setup, engine_settings(setup)
        hardware = setup.config["hardware"]
        if hardware["name"] != "local":
            setup.notice(
                f"hardware={hardware['name']} does not apply to the engine, which runs on this machine"
            )
        else:
            refuse_unknown(hardware, ("name", "profile"), "hardware")
        self._profile: Profile | None = None
        costs: Costs | None = None
        if hardware["name"] == "local" and hardware["profile"]:
            gpu, self._profile = read_gpu(setup)
            costs = CostModel(self._profile, gpu, setup.shape)
        self.devices = _deploy(setup, settings)
        self.costs = costs or self.devices.roofline
        self._peak = self.devices.peak

    def tokenizer(self) -> "Tokenizer | None":
        try:
            return self._setup.tokenizer
        except InputError:
            if self._setup.model.tokenizer:
                raise
            return None  # token ids need none

    def run(self, workload: Workload, progress: Progress = lambda ended: None) -> Run:
        from engines.clients.local import play

        setup = self._setup
        textual = setup.model.weights != "random" or any(job.stop_at_eos for job in workload.jobs)
        tokenizer = self.tokenizer() if textual else None
        record, texts = play(
            self.devices,
            workload,
            setup.fleet(),
            costs=self.costs,
            seed=setup.seed,
            tokenizer=tokenizer,
            progress=progress,
        )
        run = self.summarize(record, workload)
        made = {sequence.job.id: sequence.output_ids for sequence in record.sequences}
        run.outputs = [
            {
                "id": job.id,
                "token_ids": made[job.id],
                "text": texts.get(job.id, tokenizer and tokenizer.decode(made[job.id])),
            }
            for job in workload.jobs
        ]
        return run

    def summarize(self, record: Record, workload: Workload) -> Run:
        about = {
            "simulated": False,
            "engine": self.devices.about,
            "profile": self._profile
            and {"name": self._profile.name, "calibrated": self._profile.calibrated},
            "roofline": asdict(self.devices.roofline),
        }
        run = summarized(
            self._setup, workload, Results(record, workload), self.devices.limits, self._peak, about
        )
        run.profile = self._profile
        return run

    def close(self) -> None:
        self.devices.close()


def _deploy(setup: Setup, settings: EngineSettings) -> "Devices":
    from engines.executor.deployment import Deployment
    from engines.executor.workers import Workers

    swaps, cluster = (
        any(policy.preemption in ("swap", "auto") for policy in setup.fleet().policies),
        setup.cluster,
    )
    if cluster.size == 1:
        return Deployment(setup.checkpoint, settings, setup.serving, swaps=swaps)
    return Workers(
        setup.checkpoint,
        settings,
        setup.serving,
        swaps=swaps,
        prefill=cluster.prefill_replicas,
        count=cluster.size,
    )
