"""A summary in words and small tables, the same for the terminal and the report."""

import math
from collections.abc import Callable
from typing import Any

from research.results.distributions import STATISTICS

Summary = dict[str, Any]  # the content of a summary.json
Grid = tuple[list[str], list[list[str]]]  # a header, and rows of text
Formatter = Callable[[float | None], str]

UNKNOWN = "-"  # what every formatter makes of None and NaN
GROUPS = {"tiers": "Tier", "tenants": "Tenant", "replicas": "Replica"}
LATENCIES = {
    "ttft_s": "TTFT",
    "tpot_s": "TPOT",
    "itl_s": "ITL",
    "e2e_s": "E2E",
    "queue_s": "Queueing",
    "frontend_s": "Front end",
}
GROUP_LATENCIES = [
    ("ttft_s", "mean"),
    ("ttft_s", "p99"),
    ("tpot_s", "mean"),
    ("tpot_s", "p99"),
    ("e2e_s", "mean"),
]
FIRST_VERSION = "0.1.0"
STEADY_STATISTICS = ("mean", "p99")  # that stand beside the whole run's
OVERLOADED = (
    "overloaded: the work in the system kept growing, so latencies depend on how long the run was"
)
TOO_SHORT = (
    "too short to tell whether this load can be sustained: no steady window was found. "
    "Run more requests"
)
NOT_SETTLED = "not settled: the search for capacity would have needed a longer workload"
TOLD_LENGTHS = "told true output lengths, which no real server knows"


def seconds(value: float | None) -> str:
    if value is None or math.isnan(value):
        return UNKNOWN
    # These bounds are where three digits would round up to 1e+03.
    if abs(value) < 0.9995:
        return f"{value * 1e3:.3g} ms"
    if abs(value) < 999.5:
        return f"{value:.3g} s"
    return f"{value:,.0f} s"


def percent(value: float | None) -> str:
    if value is None or math.isnan(value):
        return UNKNOWN
    return f"{value:.1%}"


def amount(value: float | None) -> str:
    if value is None or math.isnan(value):
        return UNKNOWN
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def number(value: float | None) -> str:
    """For a quantity whose unit and size are not known."""
    if value is not None and abs(value) >= 1e12:
        return f"{value:.3g}"
    return amount(value)


def times(value: float | None) -> str:
    if value is None or math.isnan(value):
        return UNKNOWN
    return f"{value:.2f}x"


def format_of(metric: str) -> Formatter:
    """Returns the formatter for a dotted metric, going by the unit in its name."""
    if any(part.endswith("_s") and not part.endswith("_per_s") for part in metric.split(".")):
        return seconds
    if any(word in metric for word in ("share", "attainment", "utilization", "hit_rate")):
        return percent
    return amount


def title(summary: Summary) -> str:
    """Says what ran and where, and whether it was simulated or measured."""
    run = summary["run"]
    if "remote" in run:
        return "{model} at {url}, measured from the client".format(**run["remote"])
    parts = [run["labels"]["policy"], run["labels"]["model"]]
    if summary["replicas"]:
        cluster = summary["config"]["cluster"]
        parts.append(layout(cluster["replicas"], cluster["prefill_replicas"]))
    if run["simulated"]:
        parts.append(f"simulated on {_simulated_hardware(summary)}")
    else:
        parts.append(f"measured on {engine(run['engine'])}")
    return ", ".join(parts)


def engine(about: dict[str, Any]) -> str:
    """Such as "cpu, 2 threads (simd kernels, AVX2, float32, 16-bit weights)"."""
    details = [
        f"{about['kernels']} kernels",
        about.get("kernel_variant"),  # the first release stored none
        about["dtype"],
        f"{about['weight_bits']}-bit weights",
    ]
    return f"{about['device']} ({', '.join(filter(None, details))})"


def _simulated_hardware(summary: Summary) -> str:
    run = summary["run"]
    hardware: str = run["labels"]["hardware"]
    gpus = summary["config"]["hardware"].get("tensor_parallel", 1)
    if gpus > 1:
        hardware = f"{gpus} x {hardware}"
    if run["profile"]:
        hardware += f" (profile {run['profile']['name']})"
    return hardware


def layout(replicas: int, prefill_replicas: int) -> str:
    if prefill_replicas:
        return f"{prefill_replicas} prefill + {replicas} decode replicas"
    if replicas == 1:
        return "1 replica"
    return f"{replicas} replicas"


def _statistic_columns(summary: Summary) -> dict[str, tuple[Summary, str]]:
    """Returns, under each heading, the summary to read and the statistic to take from it."""
    columns = {statistic: (summary, statistic) for statistic in STATISTICS}
    if steady := steady_of(summary):
        columns |= {f"steady {each}": (steady, each) for each in STEADY_STATISTICS}
    return columns


def latency_table(summary: Summary) -> Grid:
    columns = _statistic_columns(summary)
    rows = []
    for key, name in LATENCIES.items():
        if key == "frontend_s":
            if not summary.get(key, {}).get("max"):  # there is none, or it is not known
                continue
            name = "of which front end"
        values = [seconds(source[key][statistic]) for source, statistic in columns.values()]
        rows.append([name, *values])
    return ["", *columns], rows


def steady_of(summary: Summary) -> Summary | None:
    """Returns the steady figures to show. A window that the user chose stands in their place."""
    return None if "window_s" in summary else summary.get("steady")


def span(window_s: list[float]) -> str:
    start_s, end_s = window_s
    return f"{amount(start_s)} s to {amount(end_s)} s"


def version(about: dict[str, Any]) -> str:
    """Returns the version in a summary's `run`, which the first release did not record."""
    return str(about.get("version", FIRST_VERSION))


def arrival_unit(about: dict[str, Any], config: dict[str, Any]) -> str:
    """Returns what `workload.rate` counts, from a summary's `run` and `config`."""
    if "rate_unit" in about:
        return stored_unit(about["rate_unit"])
    # The first release did not record it.
    return "sessions/s" if config["workload"].get("turns", 1) > 1 else "requests/s"


def stored_unit(unit: str) -> str:
    """Returns a rate's unit as it is shown. Older folders have another word for sessions."""
    return unit.replace("conversations", "sessions")


def outcomes(requests: dict[str, int]) -> str:
    """Words the counts of requests by status: "8 of 10 finished, 2 timed out"."""
    parts = [f"{requests['finished']:,} of {requests['submitted']:,} finished"]
    for status, count in requests.items():
        if count and status not in ("submitted", "finished"):
            parts.append(f"{count:,} {status.replace('_', ' ')}")
    return ", ".join(parts)


def limits(config: dict[str, Any]) -> str:
    """Words the SLOs of a config, to follow "within"."""
    if config["tiers"]:
        return "each tier's limits"
    slo = config["slo"]
    given = [f"{name} {seconds(slo[key])}" for key, name in LATENCIES.items() if slo.get(key)]
    return ", ".join(given) or "no limits"


def headlines(summary: Summary) -> list[tuple[str, str]]:
    """Returns a name and a line of text for each thing that the run knows."""
    tokens_per_s = amount(summary["output_tokens_per_s"])
    requests_per_s = amount(summary["requests_per_s"])
    within = f"{percent(summary['slo_attainment'])} within {limits(summary['config'])}"
    lines = [
        ("Requests", f"{outcomes(summary['requests'])}, in {seconds(summary['duration_s'])}"),
        ("Throughput", f"{tokens_per_s} output tokens/s, {requests_per_s} requests/s"),
        ("SLO", f"{within}; goodput {amount(summary['goodput_per_s'])}/s"),
    ]
    if "window_s" in summary:
        lines.insert(0, ("Window", f"{span(summary['window_s'])}, for every figure"))
    if steady := steady_of(summary):
        lines.append(("Steady", _steady(steady)))
    if sessions := summary.get("sessions"):
        lines.append(("Sessions", _sessions(sessions)))
    lines.append(("Tokens", _tokens(summary["tokens"])))
    if summary["steps"] is not None:  # the client of a remote server sees no steps
        lines.append(("Steps", _steps(summary)))
        lines.append(("Utilisation", _utilisation(summary["utilization"])))
    if summary["steps"] and summary["run"].get("hooks", {}).get("total_s"):
        lines.append(("Hooks", _hooks(summary)))
    if memory := summary["run"].get("memory"):
        lines.append(("Memory", _memory(memory)))
    if summary["fairness"] is not None:
        lines.append(("Fairness", f"{summary['fairness']:.3f} (Jain's index over tenants)"))
    return lines


def _steady(steady: Summary) -> str:
    tokens = f"{amount(steady['output_tokens_per_s'])} output tokens/s"
    within = f"{percent(steady['slo_attainment'])} within SLO"
    goodput = f"goodput {amount(steady['goodput_per_s'])}/s"
    return f"{span(steady['window_s'])}: {tokens}, {within}, {goodput}"


def _sessions(sessions: Summary) -> str:
    def spread(key: str) -> str:
        return f"mean {seconds(sessions[key]['mean'])}, p99 {seconds(sessions[key]['p99'])}"

    text = f"{sessions['completed']:,} of {sessions['count']:,} completed"
    if sessions["completed"]:
        text += f": {spread('completion_s')}; without pauses, {spread('serving_s')}"
    return text


def capacity(summary: Summary) -> str:
    """Words the result of a search for capacity."""
    found = summary["capacity"]
    unit = arrival_unit(summary["run"], summary["config"])
    text = f"{amount(found['rate_per_s'])} {unit}; any more fails on {found['binding']}"
    return text if found.get("settled", True) else f"{text} (not settled)"


def _tokens(counts: dict[str, int | None]) -> str:
    parts = {kind: f"{count:,} {kind}" for kind, count in counts.items() if count is not None}
    parts.pop("host_cached", None)
    if counts.get("host_cached"):
        parts["cached"] += f" ({counts['host_cached']:,} of them on the host)"
    return ", ".join(parts.values())


def _steps(summary: Summary) -> str:
    preemptions = f"{summary['preemptions']:,} preemptions ({summary['swaps']:,} swapped)"
    text = f"{summary['steps']:,}, with {preemptions}, in {summary['run']['kv_blocks']:,} KV blocks"
    if summary["replicas"]:
        text += " a replica"
    if summary["kv_transfers"]:
        text += f"; {summary['kv_transfers']:,} KV transfers"
    return text


def _hooks(summary: Summary) -> str:
    hooks = summary["run"]["hooks"]
    slowest = next(iter(hooks["by_hook_s"]))
    text = f"{amount(hooks['per_step_s'] * 1e6)} µs a step on this machine, most in {slowest}()"
    if not summary["run"]["simulated"]:
        return text
    if summary["config"]["backend"].get("charge_hooks"):
        return f"{text}; added to the steps"
    return f"{text}; backend.charge_hooks=true adds it to the steps"


def _memory(memory: dict[str, int]) -> str:
    text = f"{amount(memory['weight_bytes'] / 1e9)} GB of weights"
    windowed = memory["windowed_kv_bytes_per_token"]
    text += f"; {amount((memory['kv_bytes_per_token'] + windowed) / 1e3)} kB of KV a token"
    if windowed:
        text += f" ({amount(windowed / 1e3)} of it in a window)"
    if memory["state_bytes_per_request"]:
        text += f", {amount(memory['state_bytes_per_request'] / 1e6)} MB of state a request"
    text += f"; {memory['kv_tokens']:,} tokens fit"
    if windowed or memory["state_bytes_per_request"]:
        text += ", in the longest requests"
    return text


def _utilisation(shares: dict[str, float | None]) -> str:
    text = f"{percent(shares['busy'])} busy"
    if shares["compute"] is not None:
        text += f", using {percent(shares['compute'])} of FLOP/s"
        text += f", {percent(shares['bandwidth'])} of bandwidth"
    return text


def details(summary: Summary, most: int) -> list[Grid]:
    """Returns the tables that only some runs have, each of at most so many rows."""
    grids = [custom_table(summary, most)] if summary.get("custom") else []
    return grids + [group_table(summary, kind, most) for kind in GROUPS if summary[kind]]


def custom_table(summary: Summary, most: int) -> Grid:
    """Tabulates the first of the policy's own metrics."""
    columns = _statistic_columns(summary)
    header = ["Custom metric", "count", *columns]
    names = list(summary["custom"])
    rows = []
    for name in names[:most]:
        values = [number(source["custom"][name][each]) for source, each in columns.values()]
        rows.append([name, f"{summary['custom'][name]['count']:,}", *values])
    return header, rows + _the_rest(len(names) - most, header)


def _the_rest(count: int, header: list[str]) -> list[list[str]]:
    """Returns a row that says how many were left out, if any were."""
    blanks = [""] * (len(header) - 1)
    return [[f"and {count:,} more", *blanks]] if count > 0 else []


def group_table(summary: Summary, kind: str, most: int) -> Grid:
    """Tabulates one of `GROUPS`: the `most` largest tiers or tenants, or the first replicas."""
    groups = summary[kind]
    latencies = [f"{LATENCIES[key]} {statistic}" for key, statistic in GROUP_LATENCIES]
    header = [GROUPS[kind], "Requests", *latencies, "SLO met"]
    rows = []
    if kind == "replicas":
        header.append("Busy")
        for name in list(groups)[:most]:
            label = _replica_label(name, summary["config"]["cluster"]["prefill_replicas"])
            rows.append([label, *_group_values(groups[name]), percent(groups[name]["busy"])])
    else:
        largest_first = sorted(groups, key=lambda name: -groups[name]["requests"]["submitted"])
        for name in largest_first[:most]:
            rows.append([name or "(none)", *_group_values(groups[name])])
    return header, rows + _the_rest(len(groups) - most, header)


def _replica_label(index: str, prefill_replicas: int) -> str:
    if not prefill_replicas:
        return index
    pool = "prefill" if int(index) < prefill_replicas else "decode"
    return f"{index} ({pool})"


def _group_values(group: dict[str, Any]) -> list[str]:
    latencies = [seconds(group[key][statistic]) for key, statistic in GROUP_LATENCIES]
    attainment = group["slo_attainment"] if group["requests"]["submitted"] else None
    return [outcomes(group["requests"]), *latencies, percent(attainment)]


def warnings(summary: Summary) -> list[str]:
    """Returns what a reader must know before trusting the run's numbers."""
    notes = list(summary["run"]["notices"])
    for reason, count in summary["unfinished"].items():
        notes.append(f"{count:,} did not finish. The first: {reason}")
    if summary["overloaded"]:
        notes.append(OVERLOADED)
    if summary.get("regime") == "too_short":
        notes.append(TOO_SHORT)
    if summary["used_oracle"]:
        notes.append(f"the policy was {TOLD_LENGTHS}")
    return notes
