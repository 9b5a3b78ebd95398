"""A summary in words and small tables, the same for the terminal and the report."""

from collections.abc import Callable
from typing import Any

from research.results.metrics import STATISTICS

Summary = dict[str, Any]
Grid = tuple[list[str], list[list[str]]]

GROUPS = ("tiers", "tenants", "replicas")
LATENCIES = {
    "ttft_s": "TTFT",
    "tpot_s": "TPOT",
    "itl_s": "ITL",
    "e2e_s": "E2E",
    "queue_s": "Queueing",
}


def seconds(value: float | None) -> str:
    if value is None or value != value:
        return "-"
    return (
        f"{value * 1e3:.3g} ms"
        if abs(value) < 0.9995
        else f"{value:.3g} s"
        if abs(value) < 999.5
        else f"{value:,.0f} s"
    )


def percent(value: float | None) -> str:
    return "-" if value is None or value != value else f"{value:.1%}"


def amount(value: float | None) -> str:
    return (
        "-"
        if value is None or value != value
        else f"{value:,.0f}"
        if abs(value) >= 100
        else f"{value:.3g}"
    )


def times(value: float | None) -> str:
    return "-" if value is None or value != value else f"{value:.2f}x"


def format_of(metric: str) -> Callable[[float | None], str]:
    """By the unit in its name."""
    if any(part.endswith("_s") and not part.endswith("_per_s") for part in metric.split(".")):
        return seconds
    return (
        percent
        if any(word in metric for word in ("share", "attainment", "utilization", "hit_rate"))
        else amount
    )


def title(summary: Summary) -> str:
    run, labels = summary["run"], summary["run"]["labels"]
    if "remote" in run:
        return "{model} at {url}, measured from the client".format(**run["remote"])
    if run["simulated"]:
        ways, profile = summary["config"]["hardware"].get("tensor_parallel", 1), run["profile"]
        where = f"simulated on {f'{ways} x ' * (ways > 1)}{labels['hardware']}" + (
            f" (profile {profile['name']})" if profile else ""
        )
    else:
        where = (
            "measured on {device} ({kernels} kernels, {dtype}, {weight_bits}-bit weights)".format(
                **run["engine"]
            )
        )
    cluster = summary["config"]["cluster"]
    fleet = (
        f"{layout(cluster['replicas'], cluster['prefill_replicas'])}, "
        if summary["replicas"]
        else ""
    )
    return f"{labels['policy']}, {labels['model']}, {fleet}{where}"


def layout(replicas: int, prefill_replicas: int) -> str:
    if prefill_replicas:
        return f"{prefill_replicas} prefill + {replicas} decode replicas"
    return f"{replicas} replica{'s' * (replicas != 1)}"


def latency_table(summary: Summary) -> Grid:
    return ["", *STATISTICS], [
        [name, *(seconds(summary[key][s]) for s in STATISTICS)] for key, name in LATENCIES.items()
    ]


def outcomes(requests: dict[str, int]) -> str:
    others = [
        f", {count:,} {name.replace('_', ' ')}"
        for name, count in requests.items()
        if count and name not in ("submitted", "finished")
    ]
    return f"{requests['finished']:,} of {requests['submitted']:,} finished{''.join(others)}"


def limits(config: dict[str, Any]) -> str:
    slo = config["slo"]
    return (
        "each tier's limits"
        if config["tiers"]
        else f"TTFT {seconds(slo['ttft_s'])}, TPOT {seconds(slo['tpot_s'])}"
    )


def headlines(summary: Summary) -> list[tuple[str, str]]:
    tokens, use = summary["tokens"], summary["utilization"]
    useful = (
        ""
        if use["compute"] is None
        else f", using {percent(use['compute'])} of FLOP/s, {percent(use['bandwidth'])} of bandwidth"
    )
    within = f"{percent(summary['slo_attainment'])} within {limits(summary['config'])}"
    lines = [
        ("Requests", f"{outcomes(summary['requests'])}, in {seconds(summary['duration_s'])}"),
        (
            "Throughput",
            f"{amount(summary['output_tokens_per_s'])} output tokens/s, {amount(summary['requests_per_s'])} requests/s",
        ),
        (
            "SLO",
            f"{within}; goodput {amount(summary['goodput_per_s'])}/s",
        ),
        (
            "Tokens",
            ", ".join(f"{count:,} {name}" for name, count in tokens.items() if count is not None),
        ),
    ]
    if summary["steps"] is not None:
        transfers = f"; {summary['kv_transfers']:,} KV transfers" * bool(summary["kv_transfers"])
        steps = (
            f"{summary['steps']:,}, with {summary['preemptions']:,} preemptions ({summary['swaps']:,} swapped), "
            f"in {summary['run']['kv_blocks']:,} KV blocks{' a replica' * bool(summary['replicas'])}{transfers}"
        )
        lines += [("Steps", steps), ("Utilisation", f"{percent(use['busy'])} busy{useful}")]
    if summary["fairness"] is not None:
        lines.append(("Fairness", f"{summary['fairness']:.3f} (Jain's index over tenants)"))
    return lines


def group_table(summary: Summary, kind: str, most: int) -> Grid:
    """The `most` largest tiers or tenants, or the first replicas."""
    groups, of_replicas = list(summary[kind].items()), kind == "replicas"
    if not of_replicas:
        groups.sort(key=lambda item: -item[1]["requests"]["submitted"])
    prefills = summary["config"]["cluster"]["prefill_replicas"] * of_replicas
    rows = [
        [
            f"{name} ({'prefill' if int(name) < prefills else 'decode'})"
            if prefills
            else name or "(none)",
            outcomes(group["requests"]),
            *(seconds(group[key][s]) for key in ("ttft_s", "tpot_s") for s in ("mean", "p99")),
            seconds(group["e2e_s"]["mean"]),
            percent(group["slo_attainment"]),
            *([percent(group["busy"])] if of_replicas else []),
        ]
        for name, group in groups[:most]
    ]
    rows += [[f"and {len(groups) - most:,} more", *[""] * (7 + of_replicas)]] * (len(groups) > most)
    return [
        kind[:-1].title(),
        "Requests",
        "TTFT mean",
        "TTFT p99",
        "TPOT mean",
        "TPOT p99",
        "E2E mean",
        "SLO met",
        *["Busy"] * of_replicas,
    ], rows


def warnings(summary: Summary) -> list[str]:
    notes = list(summary["run"]["notices"])
    notes += [
        f"{count:,} did not finish. The first: {reason}"
        for reason, count in summary["unfinished"].items()
    ]
    if summary["overloaded"]:
        notes.append(
            "overloaded: the queue kept growing, so latencies depend on how long the run was"
        )
    if summary["used_oracle"]:
        notes.append("the policy was told true output lengths, which no real server knows")
    return notes
