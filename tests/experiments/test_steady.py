"""Steady windows and overload, against queueing theory and a token-by-token count."""

import numpy as np
import pytest

from experiments.config.presets import flatten, preset_names
from experiments.folder import RunFolder, write_run
from experiments.folder.contents import joined
from research import InputError
from research.models.reading import stored_model
from research.results import history, tables
from research.results.distributions import Weighted, distribution, weighted_distribution
from research.results.metrics import summarize_window
from research.results.regime import warm_up_length
from research.results.window import Window
from research.results.work import Peak
from tests.experiments.support import simulate
from tests.released.support import STORED

SHORT_PROMPTS = "workload=fixed workload.prompt_tokens=16 workload.output_tokens=200"
SLOW_FRONT_END = (
    "cluster.replicas=32 cluster.router=prefix workload=fixed workload.turns=4 workload.rate=7 "
    "workload.prompt_tokens=2000 workload.output_tokens=2 workload.think_s=1"
)
BUSY_CLUSTER = (
    "policy=fcfs tiers=three workload.requests=150 workload.rate=12 workload.cancel_after_s=6 "
    "kv.blocks=1200 policy.preemption=swap cluster.replicas=2 cluster.prefill_replicas=1"
)


def summary_of(overrides):
    return simulate(*overrides.split()).summary


@pytest.mark.parametrize("seed, preset", list(enumerate(preset_names("policy"))))
def test_a_queue_is_overloaded_above_its_limit_and_not_below(seed, preset):
    """One seat and 25 steps of 10 ms serve 4 requests a second."""
    queue = (
        f"policy={preset} seed={seed} hardware=constant policy.max_batch_size=1 workload=fixed "
        "workload.prompt_tokens=2 workload.output_tokens=25 workload.requests=600"
    )
    assert not summary_of(f"{queue} workload.rate=3.2")["overloaded"]
    assert summary_of(f"{queue} workload.rate=4.8")["overloaded"]


@pytest.mark.parametrize(
    "where, overrides",
    [
        ("running", "policy=vllm workload.rate=22"),
        ("preempted", f"policy=mlfq {SHORT_PROMPTS} workload.rate=100 workload.requests=600"),
        ("in transfer", "cluster.prefill_replicas=1 cluster.link_gb_per_s=0.8"),
        ("at the end of a ramp", "workload.rate=2 workload.end_rate=24 workload.requests=3000"),
    ],
)
def test_a_backlog_is_found_wherever_it_is_kept(where, overrides):
    summary = summary_of(overrides)
    assert (summary["regime"], summary["overloaded"]) == ("overloaded", True)
    assert summary["steady"] is None


@pytest.mark.parametrize(
    "overrides, regime",
    [
        ("workload=reasoning workload.requests=30", "too_short"),
        (f"policy=vllm {SHORT_PROMPTS} workload.rate=50 workload.requests=200", "too_short"),
        ("workload=multi_turn workload.turns=10 workload.rate=2", "too_short"),
        (f"{SLOW_FRONT_END} workload.requests=120", "too_short"),
        ("workload.rate=1 workload.end_rate=14", "varying"),
        ("workload.requests=10", "too_short"),
        ("workload.requests=100 workload.arrivals=all_at_once", "burst"),
        ("workload.requests=400 workload.concurrency=16", "steady"),
    ],
)
def test_a_server_that_is_only_filling_is_not_overloaded(overrides, regime):
    summary = summary_of(overrides)
    assert (summary["regime"], summary["overloaded"]) == (regime, False)
    assert (summary["steady"] is None) == (regime != "steady")


def test_steady_rates_are_the_offered_ones_and_obey_littles_law():
    """With seats to spare, 200 steps of 10 ms take 2 s whatever the load."""
    summary = summary_of(
        f"hardware=constant {SHORT_PROMPTS} workload.arrivals=uniform workload.rate=20 "
        "workload.requests=400"
    )
    steady = summary["steady"]
    start_s, end_s = steady["window_s"]
    assert 2 <= start_s <= 2.5
    assert end_s == pytest.approx(399 / 20)
    assert steady["goodput_per_s"] == pytest.approx(20, rel=0.005)
    assert steady["output_tokens_per_s"] == pytest.approx(4000, rel=0.002)
    in_batch = steady["tokens"]["output"] / steady["steps"]
    assert in_batch == pytest.approx(20 * steady["e2e_s"]["mean"], rel=0.01)
    assert summary["goodput_per_s"] < 18.5


def test_the_warm_up_ends_where_a_series_reaches_its_level():
    noise = np.random.default_rng(0).normal(0, 1, 200)
    ramp = np.minimum(np.arange(200), 40) + noise
    assert 36 <= warm_up_length(ramp) <= 44
    ramp[45:70] += 30
    assert warm_up_length(ramp) <= 45, "an early peak is not a warm-up"


@pytest.mark.parametrize("overrides", [BUSY_CLUSTER, "speculation.draft_tokens=3"])
def test_a_window_counts_what_happened_in_it_both_in_memory_and_from_files(overrides, tmp_path):
    run = simulate("workload.requests=150", *overrides.split())
    write_run(tmp_path, run)
    folder = RunFolder(tmp_path)
    stored = folder.summarize(Window(4, 9))

    requests = folder.requests()
    steps = folder.all_steps()
    token_times = [[] for _ in requests["id"]]
    timeline = folder.timeline()
    names = ("request", "first_step", "steps", "emitted")
    for request, first, count, emitted in zip(*map(timeline.get, names), strict=True):
        token_times[request] += list(np.repeat(steps["end_s"][first : first + count], emitted))
    finished = np.flatnonzero(requests["status"] == "finished")
    made = sum(4 <= time <= 9 for row in finished for time in token_times[row])
    arrived = [row for row in finished if 4 <= requests["arrival_s"][row] <= 9]
    gaps = np.concatenate([np.diff(token_times[row]) for row in arrived])
    busy_s = (steps["end_s"].clip(4, 9) - steps["start_s"].clip(4, 9)).sum()

    assert stored["output_tokens_per_s"] == pytest.approx(made / 5)
    assert stored["itl_s"]["p99"] == pytest.approx(np.percentile(gaps, 99))
    assert stored["e2e_s"]["mean"] == pytest.approx(requests["e2e_s"][arrived].mean())
    assert sum(stored["mean_latency_parts_s"].values()) == pytest.approx(stored["e2e_s"]["mean"])
    assert stored["utilization"]["busy"] == pytest.approx(busy_s / 5 / len(set(steps["replica"])))
    if stored["tiers"]:
        assert sum(tier["tokens"]["output"] for tier in stored["tiers"].values()) == made

    about = run.summary["run"]
    shape = stored_model(about["model_shape"])
    in_memory = summarize_window(run.results, Window(4, 9), shape, Peak(**about["peak"]))
    assert in_memory.pop("window_s") == stored.pop("window_s") == [4, 9]
    assert flatten(stored) == pytest.approx(flatten(in_memory))


@pytest.mark.parametrize("name", ["simulated", "engine", "sweep/1"])
def test_a_window_over_all_of_a_released_run_gives_its_summary(name):
    folder = RunFolder(STORED / name)
    window = flatten(folder.summarize(Window(0, 1e6)))
    del window["window_s"]
    assert window.pop("tokens.host_cached") == 0
    released = flatten(folder.summary)
    window = {key: value for key, value in window.items() if "frontend_s" not in key}  # it is newer
    assert window == pytest.approx({key: released[key] for key in window})


def test_an_empty_window_and_a_table_that_lost_rows_are_refused(tmp_path):
    write_run(tmp_path, simulate("workload.requests=20"))
    with pytest.raises(InputError, match="no request arrived from 100 s to 200 s"):
        RunFolder(tmp_path).summarize(Window(100, 200))
    table = tmp_path / "requests.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:11]))
    with pytest.raises(InputError, match="10 rows, but the run had 20"):
        RunFolder(tmp_path).requests()


@pytest.mark.parametrize("seed", range(8))
def test_weighted_percentiles_are_those_of_the_repeated_values(seed):
    """From one value to many, and from all alike to twelve orders of size."""
    random = np.random.default_rng(seed)
    size = [1, 7, 500, 70_000][seed % 4]
    values_ns = np.rint(10 ** random.uniform(-1, 12 if seed < 4 else 1, size)).astype(np.int64)
    counts = random.integers(0, 4, size)
    values_ns[counts == 0] *= -1
    expected = distribution(np.repeat(values_ns, counts) / 1e9)
    pieces = list(map(Weighted, np.array_split(values_ns, 3), np.array_split(counts, 3)))
    assert weighted_distribution(lambda: pieces) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("table", [tables.Results.steps, tables.Results.timeline])
def test_a_table_is_the_same_in_pieces_of_any_size(monkeypatch, table):
    overrides = "policy=vllm cluster.replicas=2 cluster.prefill_replicas=1 workload.requests=20"
    results = simulate(*overrides.split()).results
    (whole,) = table(results)
    monkeypatch.setattr(tables, "STEPS_PER_PIECE", 50)
    monkeypatch.setattr(tables, "REQUESTS_PER_PIECE", 3)
    assert len(list(table(results))) > 5
    np.testing.assert_equal(joined(table(results)), whole)


def test_gaps_and_latency_parts_are_the_same_in_pieces_of_any_size(monkeypatch):
    overrides = "policy=vllm cluster.replicas=2 cluster.prefill_replicas=1 workload.requests=20"
    whole = simulate(*overrides.split())
    monkeypatch.setattr(history, "STEPS_PER_PIECE", 7)
    monkeypatch.setattr(tables, "SPANS_PER_PIECE", 3)
    in_pieces = simulate(*overrides.split())
    assert in_pieces.results is not whole.results
    assert in_pieces.summary["itl_s"] == whole.summary["itl_s"]
    np.testing.assert_equal(in_pieces.results.requests, whole.results.requests)
