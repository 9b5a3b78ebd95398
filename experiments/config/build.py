"""Builds what checked settings describe: the model, the policies and the workload."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from engines.shape import DenseShape
from experiments.config import unused
from experiments.config.generators import generate_rows
from experiments.config.gpus import compare_speeds
from experiments.config.logs import measured_runs
from experiments.config.plugins import Plugin
from experiments.config.settings import Settings
from experiments.config.validation import validate_config
from research.cluster.cluster import Fleet
from research.copies import ties
from research.core import likely_slips
from research.errors import InputError
from research.models.reading import read_model
from research.models.shape import ModelShape
from research.policy import Policy
from research.workloads.client import Workload
from research.workloads.job import GREEDY, Job
from research.workloads.settings import Generated, Synthetic, Trace
from research.workloads.shaping import shape_workload
from research.workloads.synthetic import generate
from simulator.cost.hardware import GPU

if TYPE_CHECKING:
    from engines.models.checkpoint import Checkpoint
    from engines.models.text import Tokenizer
    from research.workloads.traces.selection import LoadedTrace

STAND_IN_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_COLUMNS_NAMED = 12
COUNTED_AS_COMPLETED = "such a session counts as completed, with the time of the turns that it has"


@dataclass(frozen=True)
class Invocation:
    """How a job was asked for, and where its results go."""

    folder: Path = Path()
    overrides: list[str] = field(default_factory=list)  # as they were typed
    presets: dict[str, Any] = field(default_factory=dict)  # the one chosen in each group
    sweep: Path | None = None  # the folder of the sweep that it is part of
    policy_label: str | None = None  # None names the policy after its class
    command: str = "run"
    given: tuple[str, ...] = ()  # the keys and groups that the user chose, such as `kv.blocks`

    def sets(self, key: str) -> bool:
        """Returns whether an override gives this very key a value."""
        return any(override_key(override) == key for override in self.overrides)


def override_key(override: str) -> str:
    """Returns `kv.blocks` for `kv.blocks=8`, with or without a leading `+`."""
    key, _, _ = override.lstrip("+").partition("=")
    return key


@dataclass(frozen=True)
class Labels:
    """Short names for tables and W&B."""

    policy: str
    backend: str
    model: str
    hardware: str
    workload: str


class Setup:
    """Makes one job's objects from its settings, each when it is first asked for.

    Whatever the user should be told, by this class or by a backend, goes through `notice`.
    The run stores `notices` in its summary, and the commands print them.
    """

    def __init__(self, settings: Settings, invocation: Invocation) -> None:
        self.settings = settings
        self.invocation = invocation
        self.labels = _labels(settings, invocation)
        self.notices: list[str] = []
        self.ignored: list[str] = []  # those of the notices that are about keys with no effect
        if invocation.given:
            rules = unused.in_settings(
                settings, invocation.command, self.labels.policy, in_sweep=bool(invocation.sweep)
            )
            self.notice_unused(rules)
            self._notice_other_speeds()
        self._notice_policy_conflicts()

    def notice(self, text: str) -> None:
        if text not in self.notices:
            self.notices.append(text)

    def with_keys(self, **sections: Mapping[str, Any]) -> "Setup":
        """Returns a new setup in which some keys of these sections are changed."""
        config = self.settings.config
        merged = {name: {**config[name], **keys} for name, keys in sections.items()}
        return self.with_sections(**merged)

    def with_sections(self, **sections: dict[str, Any]) -> "Setup":
        """Returns a new setup in which these sections are replaced whole."""
        return self._changed(sections)

    def with_seed(self, seed: int) -> "Setup":
        """Returns a new setup that differs in its seed."""
        return self._changed({"seed": seed})

    def _changed(self, values: dict[str, Any]) -> "Setup":
        # Whether the user's keys have an effect is judged by the job that they asked for.
        invocation = replace(self.invocation, given=())
        changed = Setup(validate_config(self.settings.config | values), invocation)
        if _model_choice(changed.settings) == _model_choice(self.settings):
            # A search derives many setups, which need not each read the model again.
            for name in vars(self).keys() & {"checkpoint", "shape"}:
                setattr(changed, name, getattr(self, name))
        changed.ignored += self.ignored
        changed.notices += self.ignored
        return changed

    @cached_property
    def checkpoint(self) -> "Checkpoint":
        """The model's files. A preset needs none, unless the engine loads its weights."""
        from engines.models.checkpoint import Checkpoint

        model = self.settings.model
        random_weights = model.weights == "random"
        loads_weights = self.settings.backend == "engine" and not random_weights
        if model.path is None and not loads_weights:
            return Checkpoint(model.hub, model.written_config, random_weights)
        return Checkpoint.open(
            model.source, random_weights=random_weights, tokenizer=model.tokenizer
        )

    @cached_property
    def shape(self) -> ModelShape:
        """The model as this backend serves it."""
        settings = self.settings
        on_engine = settings.backend == "engine"
        is_in_files = on_engine or settings.model.path is not None
        config = self.checkpoint.config if is_in_files else settings.model.written_config
        shape = read_model(config, settings.model.quantization, settings.serving.kv.dtype)
        if not shape.has_experts:
            self.notice_unused([unused.Unused("hardware.expert_parallel", "without experts")])
        if not on_engine:
            return shape
        DenseShape.of(shape)  # refuses the settings that only the simulator has
        return shape.within_window()

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        """The model's tokenizer, or for the simulator a stand-in if that cannot be had."""
        from engines.models.text import Tokenizer

        model = self.settings.model
        try:
            return Tokenizer(model.tokenizer or model.source)
        except InputError:
            if model.tokenizer or self.settings.backend != "simulator":
                raise
        # Many tokenizers are behind a login, and the simulator needs only the lengths.
        stand_in = Tokenizer(STAND_IN_TOKENIZER)
        self.notice(
            f"the tokenizer of {model.source} is not available, so text was measured with that of "
            f"{STAND_IN_TOKENIZER} and lengths are approximate; set model.tokenizer"
        )
        return stand_in

    def policy(self) -> Policy:
        """Returns a fresh policy."""
        return self.settings.policy.make()

    def fleet(self) -> Fleet:
        """Returns a router, and a policy for every replica: fresh, or else the user's own."""
        settings = self.settings
        cluster = settings.cluster
        router = settings.router.make_sole()
        if cluster.size == 1:
            return Fleet([settings.policy.make_sole()], 0, router, settings.seed)
        self._check_copies(settings.policy)
        policies = []
        if settings.prefill_policy:
            self._check_copies(settings.prefill_policy)
            self._check_copies(settings.router)
            policies += [settings.prefill_policy.make() for _ in range(cluster.prefill_replicas)]
        policies += [self.policy() for _ in range(cluster.replicas)]
        return Fleet(policies, cluster.prefill_replicas, router, settings.seed)

    def _check_copies(self, plugin: Plugin[Any]) -> None:
        """A user's instance is copied for each replica or pool, which must then stand alone."""
        if plugin.instance is None:
            return
        shared, bound = ties(plugin.instance)
        name = plugin.cls.__name__
        if bound:
            raise InputError(
                f"{name}.{bound[0]} refers to the instance, as a lambda that uses self does, "
                "so each copy in a cluster would read the original; "
                "make it a method, or set it in start()"
            )
        if shared:
            self.notice(f"the copies of {name} share what cannot be copied: {', '.join(shared)}")

    def workload(self, **changes: Any) -> Workload:
        """Reads or generates the requests. `changes` replace `workload.*` keys for this call."""
        return self.workload_of(None, **changes)

    def workload_of(self, trace: "LoadedTrace | None", **changes: Any) -> Workload:
        """As `workload`, but of `trace` if its file has been read already."""
        settings = self.settings
        traffic = replace(settings.traffic, **changes)
        context_tokens, _ = settings.serving.context_limit(self.shape)
        if isinstance(traffic, Trace):
            trace = trace or self._read(traffic)
            self._notice_unread(trace, traffic)
            jobs = trace.jobs
            cut_notice = _doubt_about_sessions(jobs, traffic)
            timed = trace.timed
            pace = trace.pace
            source = f"{traffic.path} ({trace.source})"
        else:
            self._notice_low_cutoffs(traffic)
            jobs, cut_notice = _generate(traffic, settings.seed, context_tokens)
            timed = False
            pace = None
            source = self.labels.workload
        workload = shape_workload(
            self._with_sampling(jobs),
            traffic,
            seed=settings.seed,
            tiers=list(settings.tiers.values()),
            context_tokens=context_tokens,
            timed=timed,
            source=source,
            recorded=pace,
        )
        if not changes:  # a search tries many lengths, and each would have its own counts
            for text in filter(None, (*workload.notices, cut_notice)):
                self.notice(text)
        self._notice_policy_needs(workload.jobs)
        return workload

    def _read(self, traffic: Trace) -> "LoadedTrace":
        from research.workloads.traces.reader import read_rows, read_trace

        seed = self.settings.seed
        tiers = self.settings.tiers
        if isinstance(traffic, Generated):
            rows = generate_rows(traffic, seed)
            return read_rows(rows, traffic, lambda: self.tokenizer, tiers, seed)
        return read_trace(traffic, lambda: self.tokenizer, tiers, seed)

    def _with_sampling(self, jobs: list[Job]) -> list[Job]:
        """Gives each job the `sampling.*` keys, with a seed of its own."""
        sampling = self.settings.sampling
        if not sampling.temperature and not sampling.stop:
            return jobs
        first_seed = (self.settings.seed + sampling.seed) << 32
        sampled = []
        for seed, job in enumerate(jobs, first_seed):
            stop = sampling.stop if job.stop_at_eos else GREEDY.stop
            sampled.append(job.replace(sampling=replace(sampling, seed=seed, stop=stop)))
        return sampled

    def notice_unused(self, rules: Iterable[unused.Unused]) -> None:
        """Notices the keys that the user gave and that these rules say have no effect."""
        traffic = self.settings.traffic
        arguments = traffic.arguments if isinstance(traffic, Generated) else {}
        generators_own = {f"workload.{key}" for key in arguments}
        given = [key for key in self.invocation.given if key not in generators_own]
        self._notice_ignored(unused.unused_notices(given, rules))

    def _notice_other_speeds(self) -> None:
        gpu = self.settings.hardware
        if self.settings.backend != "simulator" or not isinstance(gpu, GPU) or not gpu.profile:
            return
        is_preset = self.invocation.presets.get("hardware") != "datasheet"
        doubts = list(compare_speeds(gpu, self.invocation.given, is_preset=is_preset))
        if not measured_runs(self.settings.config):  # each of which has its own GPUs
            self._notice_ignored(doubts)

    def _notice_ignored(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self.ignored:
                self.ignored.append(text)
                self.notices.append(text)

    def _notice_low_cutoffs(self, traffic: Synthetic) -> None:
        for kind in ("prompt_tokens", "output_tokens"):
            key = f"workload.max_{kind}"
            median = getattr(traffic, kind)
            cutoff = getattr(traffic, f"max_{kind}")
            if key in self.invocation.given and cutoff and cutoff < median:
                self.notice(f"{key} only cuts the tail, so it is raised to the median, {median:,}")

    def _notice_unread(self, trace: "LoadedTrace", traffic: Trace) -> None:
        self.notice_unused(unused.in_trace(trace, traffic))
        for text in trace.notices:
            self.notice(text)
        columns = trace.unused_columns
        if columns:
            names = ", ".join(columns[:MOST_COLUMNS_NAMED])
            if len(columns) > MOST_COLUMNS_NAMED:
                names += f" and {len(columns) - MOST_COLUMNS_NAMED:,} more"
            self.notice(
                "unless a policy reads them in request.extra, "
                f"these columns of {self.labels.workload} are unused, and ignored: {names}"
            )

    def _notice_policy_needs(self, jobs: list[Job]) -> None:
        """Some presets mean little without a certain kind of request, or without the cache."""
        policy = self.labels.policy
        if policy == "priority" and len({job.priority for job in jobs}) == 1:
            self.notice(
                "every request has the same priority, so this is fcfs; "
                "tiers=three gives them different ones"
            )
        if policy == "continuum" and not self.settings.serving.kv.prefix_cache:
            self.notice("without kv.prefix_cache its pins keep nothing, and only hold others up")
        if policy == "trtllm" and any(job.max_tokens is None for job in jobs):
            self.notice(
                "a request without a cap reserves the whole context, so few run at once; "
                "workload.max_tokens sets the clients' cap"
            )

    def _notice_policy_conflicts(self) -> None:
        policy = self.settings.policy.example
        for slip in likely_slips(policy):
            self.notice(slip)
        drafts = self.settings.serving.speculation.draft_tokens > 0
        if drafts and policy.plan_ahead and not policy.padded:
            self.notice(
                "policy.plan_ahead cannot apply with speculation.draft_tokens, "
                "so steps are planned one at a time"
            )


def _generate(traffic: Synthetic, seed: int, context_tokens: int) -> tuple[list[Job], str]:
    """Returns the jobs, and a notice if the request after the last would be of its session."""
    if not traffic.has_sessions or traffic.requests is None:
        return generate(traffic, seed, context_tokens), ""
    *jobs, following = generate(
        replace(traffic, requests=traffic.requests + 1), seed, context_tokens
    )
    if not following.turn:
        return jobs, ""
    cut = f"workload.requests cuts the last session short, after {following.turn:,} of its turns"
    return jobs, f"{cut}; {COUNTED_AS_COMPLETED}"


def _doubt_about_sessions(jobs: list[Job], traffic: Trace) -> str:
    """Returns a notice if rows were left out. Which sessions they belong to is not kept."""
    if len(jobs) != traffic.requests or not any(job.turn for job in jobs):
        return ""
    return f"workload.requests may cut sessions short; {COUNTED_AS_COMPLETED}"


def _model_choice(settings: Settings) -> tuple[object, ...]:
    """Returns all that a setup's checkpoint and shape depend on."""
    model = replace(settings.model, max_context_tokens=None)
    return model, settings.backend, settings.serving.kv.dtype


def _labels(settings: Settings, invocation: Invocation) -> Labels:
    if isinstance(settings.traffic, Trace):
        workload = Path(settings.traffic.path).name
    else:
        workload = invocation.presets.get("workload", "synthetic")
    return Labels(
        policy=invocation.policy_label or settings.policy.cls.__name__,
        backend=settings.backend,
        model=settings.model.path or settings.model.name,
        hardware=settings.hardware.name,
        workload=workload,
    )
