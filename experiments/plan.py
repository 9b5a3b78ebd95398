"""`python -m experiments.plan`: the cheapest set-ups that meet the SLOs, by simulation."""

from experiments import cli, folder
from experiments.backends.simulator import SimulatorBackend
from experiments.config import Setup
from experiments.config.commands import PlanSettings
from experiments.config.compose import preset_names
from experiments.planning.advice import advise, verdict
from experiments.planning.search import Search
from experiments.planning.trials import Trial, Trials, sample_of
from experiments.planning.views import Plan, show_plan, write_plan_report
from experiments.reports import terminal, wording
from experiments.reports.run import show_users_policy
from research.errors import InputError
from research.settings import refuse_unknown
from research.workloads.client import Workload

NOT_GPUS = {"constant", "datasheet", "local"}
SEARCHED = (
    "hardware.tensor_parallel",
    "cluster.replicas",
    "cluster.prefill_replicas",
    "policy.token_budget",
    "policy.max_batch_size",
)


def plan(setup: Setup) -> None:
    settings = setup.settings
    options = settings.plan
    assert options, "conf/plan.yaml has the section"
    _check(setup, options)
    _notice_ignored_overrides(setup, options)
    workload = setup.workload()
    terminal.say(workload.description)
    show_users_policy(setup)

    found = _search(setup, options, workload)
    out = setup.invocation.folder
    result = {
        "simulated": True,
        "setups": [advice.as_row() for advice in found.advice],
        "none": found.hopeless,
        "config": settings.config,
    }
    folder.write_json(out / "plan.json", result)

    terms = (
        f"Simulated. {settings.slo.attainment:.1%} of requests must be within "
        f"{wording.limits(settings.config)}. Costs are in the unit of plan.prices. "
        f"The busiest window is {options.window_s:g} s long."
    )
    show_plan(found, terms)
    if settings.report:
        model = setup.labels.model
        write_plan_report(out, found, terms, model=model, workload=workload.description)
    terminal.say(f"Results are in {out}")


def _check(setup: Setup, options: PlanSettings) -> None:
    """Refuses what would fail every candidate, so that it is not taken for a GPU's fault."""
    own_gpu = setup.settings.hardware.name
    if setup.settings.backend != "simulator" or own_gpu in NOT_GPUS:
        raise InputError("plan needs backend=simulator, and takes its GPUs from plan.prices")
    if setup.policy().padded and options.disaggregated:
        raise InputError("padded batches cannot be disaggregated; set plan.disaggregated=false")
    refuse_unknown(options.prices, {own_gpu, *preset_names("hardware")} - NOT_GPUS, "plan.prices")
    if not options.prices:
        raise InputError(
            "plan.prices must give each candidate GPU's price per hour, such as plan.prices.h100=3"
        )
    # This loads the profile. With the pool's size given, the model need not fit.
    SimulatorBackend(setup.with_keys(kv={"blocks": 1}))


def _notice_ignored_overrides(setup: Setup, options: PlanSettings) -> None:
    searched = [key for key in SEARCHED if setup.invocation.sets(key)]
    if searched:
        terminal.notice(
            f"{', '.join(searched)}: ignored, since the plan searches over that; "
            "see the plan.* keys"
        )
    own_gpu = setup.settings.hardware.name
    changes_hardware = any(text.startswith("hardware.") for text in setup.invocation.overrides)
    if changes_hardware and set(options.prices) != {own_gpu}:
        terminal.notice(
            f"hardware.* overrides apply only to {own_gpu}, the GPU that hardware= names"
        )


def _search(setup: Setup, options: PlanSettings, workload: Workload) -> Plan:
    """Sizes a fleet of each GPU that has a price, and prints each answer as it is found."""
    advice = []
    hopeless = []
    with terminal.progress("Set-ups simulated", None) as advance:
        whole = Trials(setup, workload, options.window_s, advance)
        part = sample_of(workload, options.sample_requests)
        sample = whole if part is workload else Trials(setup, part, options.window_s, advance)
        search = Search(options, sample, whole)
        for gpu, price in options.prices.items():
            confirmed = search.cheapest(gpu)
            for trial in confirmed:
                advice.append(advise(setup, trial, search.one_fewer(trial.layout), price))
            if confirmed:
                terminal.say(f"{gpu}: {min(trial.layout.gpus for trial in confirmed)} needed")
            else:
                reason = _why_none(gpu, options, _tried(whole, gpu) or _tried(sample, gpu))
                hopeless.append(reason)
                terminal.say(reason)
    advice.sort(key=lambda each: (each.cost_per_hour, -each.slo_attainment))
    return Plan(advice, hopeless, list(sample.done.values()), options.prices)


def _tried(trials: Trials, gpu: str) -> list[Trial]:
    return [trial for trial in trials.done.values() if trial.layout.gpu == gpu]


def _why_none(gpu: str, options: PlanSettings, tried: list[Trial]) -> str:
    text = f"{gpu}: nothing within plan.max_gpus={options.max_gpus} meets the SLOs"
    if not tried:
        return text

    def nearness(trial: Trial) -> tuple[bool, float, int]:
        fits = bool(trial.summary)
        return fits, trial.summary.get("slo_attainment", 0.0), trial.layout.gpus

    return f"{text}; {verdict(max(tried, key=nearness))}"


if __name__ == "__main__":
    cli.main(plan, "plan")
