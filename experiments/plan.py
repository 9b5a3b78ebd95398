"""`python -m experiments.plan`: the cheapest set-ups that meet the SLOs, by simulation."""

from importlib.resources import files

from experiments import cli, folder, terminal, wording
from experiments.backends.simulator import SimulatorBackend
from experiments.config import Setup
from experiments.planning import advice
from experiments.planning.search import PlanSettings, Search
from experiments.planning.trials import Trials, sample_of
from research.errors import InputError
from research.settings import Positive, build, check, refuse_unknown

NOT_GPUS = ("constant", "datasheet", "local")
SEARCHED = (
    "hardware.tensor_parallel",
    "cluster.replicas",
    "cluster.prefill_replicas",
    "policy.token_budget",
    "policy.max_batch_size",
)


def plan(setup: Setup) -> None:
    settings, out = build(PlanSettings, setup.config["plan"], "plan"), setup.invocation.folder
    prices, workload = _prices(setup, settings), setup.workload()
    terminal.say(workload.description)
    with terminal.progress("Set-ups simulated", None) as advance:
        whole = Trials(setup, workload, settings.window_s, advance)
        part = sample_of(workload, settings.sample_requests)
        sample = whole if part is workload else Trials(setup, part, settings.window_s, advance)
        search, found, hopeless = Search(settings, sample, whole), [], []
        for gpu, price in prices.items():
            trials = search.cheapest(gpu)
            found += [
                (advice.advise(setup, each, search.one_fewer(each.layout), price), each.layout)
                for each in trials
            ]
            if trials:
                terminal.say(f"{gpu}: {min(trial.layout.gpus for trial in trials)} needed")
            else:
                hopeless.append(_why_none(gpu, settings, whole, sample))
                terminal.say(hopeless[-1])
    found.sort(key=lambda each: (each[0]["cost_per_hour"], -each[0]["slo_attainment"]))
    ranked = [each for each, _ in found]
    folder.write_json(
        out / "plan.json",
        {"simulated": True, "setups": ranked, "none": hopeless, "config": setup.config},
    )

    lead = (
        f"Simulated. {setup.slo.attainment:.1%} of requests must be within {wording.limits(setup.config)}. "
        f"Costs are in the unit of plan.prices. The busiest window is {settings.window_s:g} s long."
    )
    terminal.say(f"\n{lead}")
    if ranked:
        terminal.table(*advice.table(ranked))
    for each, layout in found:
        terminal.say(
            "\n".join(
                [
                    advice.describe(layout),
                    *(f"  {name:<15}{text}" for name, text in advice.details(each)),
                ]
            )
        )
    if setup.config["report"]:
        from experiments.reports.style import Section, write_page

        figure = advice.figure(list(sample.done.values()), ranked, prices)
        figure.savefig(out / "plan.pdf")
        sections = [Section("The cheapest of each GPU", lead, advice.table(ranked))]
        sections.append(
            Section("Cost against latency", "Stars are from the whole workload.", figure=figure)
        )
        sections += [
            Section(advice.describe(layout), table=([], advice.details(each)), labels=2)
            for each, layout in found
        ]
        write_page(
            out / "report.html",
            f"A plan for {setup.labels['model']}",
            workload.description,
            hopeless,
            sections,
        )
    terminal.say(f"Results are in {out}")


def _prices(setup: Setup, settings: PlanSettings) -> dict[str, float]:
    if setup.backend != "simulator" or setup.config["hardware"]["name"] in NOT_GPUS:
        raise InputError("plan needs backend=simulator, and takes its GPUs from plan.prices")
    if setup.policy().padded and settings.disaggregated:
        raise InputError("padded batches cannot be disaggregated; set plan.disaggregated=false")
    presets = {
        file.name.removesuffix(".yaml") for file in (files("conf") / "hardware").iterdir()
    } - set(NOT_GPUS)
    prices = {gpu: price for gpu, price in settings.prices.items() if price is not None}
    refuse_unknown(prices, presets | {own := setup.config["hardware"]["name"]}, "plan.prices")
    if not prices:
        raise InputError(
            "plan.prices must give each candidate GPU's price per hour, such as plan.prices.h100=3"
        )
    for gpu, price in prices.items():
        check(f"plan.prices.{gpu}", price, Positive)
    SimulatorBackend(
        setup.changed(kv={"blocks": 1})
    )  # checks the hardware keys, whether or not the model fits
    if searched := [key for key in SEARCHED if setup.invocation.sets(key)]:
        terminal.notice(
            f"{', '.join(searched)}: ignored, since the plan searches over that; see the plan.* keys"
        )
    if any(text.startswith("hardware.") for text in setup.invocation.overrides) and set(prices) != {
        own
    }:
        terminal.notice(f"hardware.* overrides apply only to {own}, the GPU that hardware= names")
    return prices


def _why_none(gpu: str, settings: PlanSettings, *all_trials: Trials) -> str:
    tried = next(
        filter(
            None,
            ([t for t in trials.done.values() if t.layout.gpu == gpu] for trials in all_trials),
        ),
        [],
    )
    nearest = max(
        tried,
        key=lambda trial: (trial.summary.get("slo_attainment", -1), trial.layout.gpus),
        default=None,
    )
    return f"{gpu}: nothing within plan.max_gpus={settings.max_gpus} meets the SLOs" + (
        f"; {advice.why(nearest)}" if nearest else ""
    )


if __name__ == "__main__":
    cli.main(plan, "plan")
