"""The figures of one run. Each draws a bounded number of points, however long the run."""

from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from experiments.folder import RunFolder
from experiments.reports.style import (
    BLACK,
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PALE,
    PURPLE,
    RED,
    SKY,
    panels,
)
from research.results.tables import LATENCY_PARTS, Table

SEATS = 40
COLOURS = {"waiting": PALE, "prefill": ORANGE, "decode": BLUE, "stalled": SKY, "padding": GREY}
COLOURS |= {"preempted": RED, "swapped": PURPLE, "recompute": BLACK, "transfer": GREEN}


def seat_rows(requests: Table) -> Any:
    """All requests in order of arrival, or the ones around the slowest to get its first token."""
    order = np.argsort(requests["arrival_s"], kind="stable")
    slowest = int(np.argmax(np.nan_to_num(requests["ttft_s"][order])))
    first = max(0, min(slowest - SEATS // 2, len(order) - SEATS))
    return order[first : first + SEATS]


def seat_chart(run: RunFolder, requests: Table) -> Figure:
    rows = seat_rows(requests)
    seat = {int(row): index for index, row in enumerate(rows)}
    bars: dict[str, list[tuple[int, float, float]]] = {
        name: [] for name in ("waiting", "stalled", *COLOURS)
    }
    for row, index in seat.items():
        started = np.fmin(requests["scheduled_s"][row], requests["ended_s"][row])
        bars["waiting"].append((index, requests["arrival_s"][row], started))
        bars["stalled"].append(
            (index, started, requests["ended_s"][row])
        )  # it shows wherever nothing covers it
    timeline = run.timeline(rows)
    for row, activity, start, end in zip(
        *(timeline[key].tolist() for key in ("request", "activity", "start_s", "end_s")),
        strict=True,
    ):
        group = bars["preempted" if activity in ("evicted", "paused") else activity]
        if group and group[-1][0] == seat[row] and group[-1][2] == start:
            start = group.pop()[1]
        group.append((seat[row], start, end))

    figure, (axis,) = panels(1, height=1.4 + 0.1 * max(len(rows), 10))
    for name, group in bars.items():
        boxes = [[(a, y - 0.4), (b, y - 0.4), (b, y + 0.4), (a, y + 0.4)] for y, a, b in group]
        axis.add_collection(
            PolyCollection(
                boxes, facecolors=COLOURS[name], linewidths=0, rasterized=len(boxes) > 2000
            )
        )
    axis.autoscale()
    ticks = range(0, len(rows), max(1, len(rows) // 8))
    axis.set_yticks(ticks, [requests["id"][rows[tick]][:7] for tick in ticks])
    axis.set(xlabel="Time (s)", ylabel="Request", ylim=(len(rows) - 0.4, -0.6))
    handles = [
        Patch(color=colour, label=name)
        for name, colour in COLOURS.items()
        if name != "transfer" or bars[name]
    ]
    axis.legend(
        handles=handles,
        ncols=len(handles),
        loc="lower left",
        bbox_to_anchor=(0, 1),
        columnspacing=1.2,
    )
    return figure


def plot_distribution(axis: Any, values: Any, name: str, **line: Any) -> None:
    values, shares = values[~np.isnan(values)], np.linspace(0, 100, 401)
    if len(values):
        axis.plot(np.percentile(values, shares), shares, **line)
    axis.set(xlabel=f"{name} (s)", ylabel="Requests within it (%)", ylim=(0, 102))


def distributions(requests: Table) -> Figure:
    figure, axes = panels(3, top=0.15, height=2.4)
    for axis, name in zip(axes, ("TTFT", "TPOT", "E2E"), strict=True):
        plot_distribution(
            axis, requests[f"{name.lower()}_s"][requests["status"] == "finished"], name, color=BLUE
        )
        axis.set_xlim(left=0)
    return figure


def over_time(series: Table) -> Figure:
    figure, (batch, kv, use, make_up) = panels(2, 2, height=5.0)
    time = series["time_s"]
    batch.plot(time, series["running"], color=BLUE, label="running")
    batch.plot(time, series["waiting"], color=ORANGE, label="waiting")
    kv.plot(time, 100 * series["kv_use"], color=BLUE, label="blocks in use")
    for name, label, colour in (
        ("busy", "busy", GREY),
        ("bandwidth", "useful bandwidth", GREEN),
        ("compute", "useful FLOPs", ORANGE),
    ):
        if name in series:
            use.plot(time, 100 * series[name], color=colour, label=label)
    kinds = "decode", "prefill", "padding"
    make_up.stackplot(
        time,
        *(series[f"{kind}_tokens_per_s"] for kind in kinds),
        labels=kinds,
        colors=[COLOURS[kind] for kind in kinds],
    )
    for axis, label in zip(
        (batch, kv, use, make_up),
        ("Requests", "KV pool (%)", "Utilisation (%)", "Tokens/s"),
        strict=True,
    ):
        axis.set(xlabel="Time (s)", ylabel=label, ylim=(0, 105 if "%" in label else None))
        axis.legend(ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.1)
    return figure


def in_flight(series: Table) -> Figure:
    figure, (axis,) = panels(1, top=0.15, height=2.4)
    axis.plot(series["time_s"], series["in_flight"], color=BLUE)
    axis.set(xlabel="Time (s)", ylabel="Requests in flight", ylim=(0, None))
    return figure


def where_it_went(summary: dict[str, Any], requests: Table) -> Figure:
    figure, (latency, compute) = panels(2, height=2.3, left=0.1, top=0.65)
    finished = np.flatnonzero(requests["status"] == "finished")
    by_latency = finished[np.argsort(requests["e2e_s"][finished])]
    groups = {"slowest 1%": by_latency[-max(1, len(finished) // 100) :], "all": finished}
    so_far = np.zeros(2)
    for part, name in zip(
        LATENCY_PARTS,
        ("waiting", "prefill", "decode", "stalled", "preempted", "transfer"),
        strict=True,
    ):
        if name == "transfer" and not summary["kv_transfers"]:
            continue
        means = np.array(
            [requests[part][rows].mean() if len(rows) else 0 for rows in groups.values()]
        )
        latency.barh(list(groups), means, left=so_far, color=COLOURS[name], label=name)
        so_far += means
    latency.set_xlabel("Mean E2E (s)")

    tokens = summary["tokens"]
    prompt = tokens["prompt"] - int(requests["cached_tokens"][finished].sum())
    decode = tokens["output"] - len(finished)
    parts = {
        "prefill": prompt,
        "decode": decode,
        "recompute": tokens["computed"] - prompt - decode,
        "padding": tokens["padding"],
    }
    shares = 100 * np.array(list(parts.values())) / max(sum(parts.values()), 1)
    for name, share, left in zip(parts, shares, np.cumsum(shares) - shares, strict=True):
        label = "recomputed or discarded" if name == "recompute" else name
        compute.barh(
            ["tokens"],
            share,
            left=left,
            height=0.5,
            color=COLOURS[name],
            label=f"{label} {share:.0f}%",
        )
    compute.set(xlabel="Share of the tokens computed (%)", xlim=(0, 100), ylim=(-0.5, 0.5))
    for axis, columns in ((latency, 3), (compute, 2)):
        axis.legend(ncols=columns, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0.1)
    return figure
