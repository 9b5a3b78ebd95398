"""A summary in words and small tables, the same for the terminal and the report."""

from typing import Any

from research.metrics import STATISTICS

Summary = dict[str, Any]
Grid = tuple[list[str], list[list[str]]]

LATENCIES = {"ttft_s": "TTFT", "tpot_s": "TPOT", "itl_s": "ITL", "e2e_s": "E2E", "queue_s": "Queueing"}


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
    return "-" if value is None or value != value else f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def title(summary: Summary) -> str:
    run, labels = summary["run"], summary["run"]["labels"]
    if run["simulated"]:
        ways, profile = summary["config"]["hardware"].get("tensor_parallel", 1), run["profile"]
        where = f"simulated on {f'{ways} x ' * (ways > 1)}{labels['hardware']}" + (
            f" (profile {profile['name']})" if profile else ""
        )
    else:
        where = "measured on {device} ({kernels} kernels, {dtype}, {weight_bits}-bit weights)".format(**run["engine"])
    return f"{labels['policy']}, {labels['model']}, {where}"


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


def headlines(summary: Summary) -> list[tuple[str, str]]:
    tokens, use, slo = summary["tokens"], summary["utilization"], summary["config"]["slo"]
    limits = (
        "each tier's limits"
        if summary["config"]["tiers"]
        else f"TTFT {seconds(slo['ttft_s'])}, TPOT {seconds(slo['tpot_s'])}"
    )
    useful = (
        ""
        if use["compute"] is None
        else f", using {percent(use['compute'])} of FLOP/s, {percent(use['bandwidth'])} of bandwidth"
    )
    lines = [
        ("Requests", f"{outcomes(summary['requests'])}, in {seconds(summary['duration_s'])}"),
        (
            "Throughput",
            f"{amount(summary['output_tokens_per_s'])} output tokens/s, {amount(summary['requests_per_s'])} requests/s",
        ),
        (
            "SLO",
            f"{percent(summary['slo_attainment'])} within {limits}; goodput {amount(summary['goodput_per_s'])}/s",
        ),
        ("Tokens", ", ".join(f"{count:,} {name}" for name, count in tokens.items())),
        (
            "Steps",
            f"{summary['steps']:,}, with {summary['preemptions']:,} preemptions ({summary['swaps']:,} swapped), "
            f"in {summary['run']['kv_blocks']:,} KV blocks",
        ),
        ("Utilisation", f"{percent(use['busy'])} busy{useful}"),
    ]
    if summary["fairness"] is not None:
        lines.append(("Fairness", f"{summary['fairness']:.3f} (Jain's index over tenants)"))
    return lines


def group_table(summary: Summary, kind: str, most: int) -> Grid:
    """The `most` largest tiers or tenants."""
    groups = sorted(summary[kind].items(), key=lambda item: -item[1]["requests"]["submitted"])
    rows = [
        [
            name or "(none)",
            outcomes(group["requests"]),
            *(seconds(group[key][s]) for key in ("ttft_s", "tpot_s") for s in ("mean", "p99")),
            seconds(group["e2e_s"]["mean"]),
            percent(group["slo_attainment"]),
        ]
        for name, group in groups[:most]
    ]
    rows += [[f"and {len(groups) - most:,} more", *[""] * 7]] * (len(groups) > most)
    return [
        kind[:-1].title(),
        "Requests",
        "TTFT mean",
        "TTFT p99",
        "TPOT mean",
        "TPOT p99",
        "E2E mean",
        "SLO met",
    ], rows


def warnings(summary: Summary) -> list[str]:
    notes = list(summary["run"]["notices"])
    notes += [f"{count:,} did not finish. The first: {reason}" for reason, count in summary["unfinished"].items()]
    if summary["overloaded"]:
        notes.append("overloaded: the queue kept growing, so latencies depend on how long the run was")
    if summary["used_oracle"]:
        notes.append("the policy was told true output lengths, which no real server knows")
    return notes
