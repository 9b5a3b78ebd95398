"""A report's statistics, the time that its figures cover, and which runs it compares."""

import json
import math
import shutil

import numpy as np
import pytest
from scipy import stats

from experiments import folder
from experiments.config import SweepSettings
from experiments.config.compose import compose_setup
from experiments.config.presets import flatten
from experiments.config.sweep import RUN_METRICS
from experiments.folder import RunFolder
from experiments.report import report
from experiments.reports import sweep_notes, sweep_tables, wording
from experiments.reports.comparison import Comparison
from experiments.reports.perfetto import write_perfetto
from experiments.reports.run import conclude
from experiments.reports.sketches import PERCENTS, pooled, sketch_latencies
from experiments.reports.sweep import report_sweep
from experiments.reports.sweep_figures import draw
from experiments.reports.sweep_runs import compared
from research.errors import InputError
from research.results.window import WHOLE_RUN
from tests.experiments.support import QUIET, command, read, simulate
from tests.released.support import STORED

# Every request takes 101 steps of 10 ms, and 32 at a time, so the limit is 31.7 a second.
QUEUE = [
    "hardware=constant",
    "hardware.step_s=0.01",
    "workload=fixed",
    "workload.prompt_tokens=8",
    "workload.output_tokens=101",
    "workload.arrivals=uniform",
    "workload.requests=240",
    "policy.max_batch_size=32",
    "tiers=three",
]
LIMIT_PER_S = 32 / 1.01
RATES = (12, 24, 60, 200)


@pytest.fixture(scope="module")
def loads(tmp_path_factory):
    """A sweep of the queue over `RATES`."""
    sweep = tmp_path_factory.mktemp("loads")
    for job, rate in enumerate(RATES):
        (sweep / str(job)).mkdir()
        folder.write_run(sweep / str(job), simulate(*QUEUE, f"workload.rate={rate}"))
    return sweep


@pytest.fixture
def copy(loads, tmp_path):
    return shutil.copytree(loads, tmp_path / "loads")


def invent(sweep, values, *fixed, about=None, first_seed=0):
    """Writes summaries in which each policy has these values of each metric, one for each seed."""
    for policy, metrics in values.items():
        for index, row in enumerate(zip(*metrics.values(), strict=True)):
            summary = read(STORED / "sweep/0/summary.json")
            for metric, value in zip(metrics, row, strict=True):
                name, _, statistic = metric.partition(".")
                summary[name] = summary[name] | {statistic: value} if statistic else value
            seed = summary["config"]["seed"] = first_seed + index
            summary["run"] |= {"overrides": [f"policy={policy}", f"seed={seed}", *fixed]}
            summary["run"] |= about or {}
            job = sweep / str(len(list(sweep.glob("*"))))
            job.mkdir(parents=True)
            folder.write_json(job / "summary.json", summary)
    return sweep


def compare(*sweeps, **options):
    return Comparison(list(sweeps), SweepSettings(**options), sketch=True)


def rows_of(grid):
    header, rows = grid
    return [dict(zip(header, row, strict=True)) for row in rows]


@pytest.mark.parametrize("metric", ["e2e_s.mean", "goodput_per_s", "slo_attainment"])
def test_a_winner_must_win_beyond_its_paired_interval(metric, tmp_path):
    random = np.random.default_rng(0)
    verdicts = set()
    for case in range(12):
        luck = random.uniform(0.3, 0.7, 4)
        ours = luck + random.normal(random.choice([-0.05, 0.05]), 0.03, 4)
        sweep = invent(tmp_path / str(case), {"a": {metric: luck}, "b": {metric: ours}})
        comparison = compare(sweep, metrics=[metric])
        test = stats.ttest_rel(ours, luck)

        change = comparison.change(("b",), ("a",), metric)
        scale = 1 if metric == "slo_attainment" else luck.mean()
        interval = np.array(test.confidence_interval()) / scale
        assert [change.low, change.high] == pytest.approx(interval)

        b_is_better = (test.statistic < 0) == (metric == "e2e_s.mean")
        winner = "b" if b_is_better else "a"
        expected = winner if test.pvalue < 0.05 else "tie"
        assert sweep_tables.winners(comparison)[1] == [[expected]]
        verdicts.add(expected)
    assert verdicts == {"a", "b", "tie"}


def test_one_seed_concludes_nothing_however_often_it_is_run(tmp_path, capsys):
    for _ in range(3):
        invent(tmp_path, {"a": {"e2e_s.mean": [1.0]}, "b": {"e2e_s.mean": [2.0]}})
    assert compare(tmp_path).change(("b",), ("a",), "e2e_s.mean").half_width is None
    report_sweep(tmp_path, html=False, sweep={})
    assert "nothing can be concluded beyond that seed" in capsys.readouterr().out


def test_intervals_stay_within_what_is_possible(tmp_path):
    shares = [1.0, 1.0, 0.7]
    times_s = [0.1, 0.1, 3.0]
    for rate in (1, 2):
        values = {"a": {"slo_attainment": shares, "e2e_s.mean": times_s}}
        invent(tmp_path, values, f"workload.rate={rate}")
    comparison = compare(tmp_path, metrics=["slo_attainment", "e2e_s.mean"])
    share = stats.ttest_1samp(shares, 0).confidence_interval()
    time_s = stats.ttest_1samp(times_s, 0).confidence_interval()
    assert share.high > 1
    assert time_s.low < 0

    (drawn,) = draw(comparison)
    bars = [axis.collections[0].get_segments()[0][:, 1] for axis in drawn.figure.axes]
    assert np.array(bars) == pytest.approx(np.array([[share.low, 1], [0, time_s.high]]))
    row, _ = rows_of(sweep_tables.metrics(comparison, intervals=True))
    assert row["SLO met"].endswith(" to 100.0%)")
    assert "(0 to " in row["E2E"]


def test_the_drain_does_not_count_against_a_rate(copy, capsys):
    comparison = compare(copy)
    for rate in RATES:
        tokens_per_s = comparison.estimate((str(rate),), "output_tokens_per_s").mean
        assert tokens_per_s == pytest.approx(101 * min(rate, LIMIT_PER_S), rel=0.01)
    assert comparison.estimate(("12",), "goodput_per_s").mean == pytest.approx(12, rel=0.01)

    report_sweep(copy, html=False, sweep={})
    assert "steady window" in capsys.readouterr().out
    rows = read(copy / "results.csv")
    assert [row["regime"] for row in rows] == ["steady", "steady", "overloaded", "overloaded"]
    assert float(rows[0]["goodput_per_s"]) == read(copy / "0/summary.json")["goodput_per_s"] < 11.6
    assert float(rows[0]["steady.goodput_per_s"]) == pytest.approx(12, rel=0.01)


@pytest.mark.parametrize("group", ["", "tiers.standard."])
def test_goodput_under_load_agrees_with_the_attainment_beside_it(group, loads):
    results = compare(loads).finished[2].results
    attainment = results[f"{group}slo_attainment"]
    assert 0 < attainment < 1
    expected = results[f"under_load.{group}requests_per_s"] * attainment
    assert results[f"under_load.{group}goodput_per_s"] == pytest.approx(expected)
    assert compare(loads).estimate(("60",), f"{group}goodput_per_s").mean == pytest.approx(expected)


def test_a_rejected_request_counts_against_goodput_once(tmp_path):
    run = simulate(*QUEUE, "workload.rate=60", "admission.max_queue=60")
    folder.write_run(tmp_path, run)
    requests = RunFolder(tmp_path).requests()
    finished = requests["status"] == "finished"
    assert not finished.all()
    results = compare(tmp_path).finished[0].results
    expected = results["under_load.requests_per_s"] * requests["met_slo"][finished].mean()
    assert results["under_load.goodput_per_s"] == pytest.approx(expected)


def test_a_varying_load_is_compared_whole_and_has_no_mark(tmp_path):
    ramp = ["workload.rate=1", "workload.end_rate=25", "workload.requests=1000"]
    folder.write_run(tmp_path, simulate(*QUEUE, *ramp))
    comparison = compare(tmp_path)
    assert comparison.finished[0].results["regime"] == "varying"
    assert "warm-up and drain included" in sweep_notes.covered(comparison)
    assert not sweep_notes.marks(comparison)


def test_like_is_compared_with_like(loads):
    steady, faster, overloaded = (read(loads / f"{job}/summary.json") for job in range(3))
    comparison = compare(loads)
    metric = "utilization.busy"
    difference = faster["steady"]["utilization"]["busy"] - steady["steady"]["utilization"]["busy"]
    assert comparison.change(("24",), ("12",), metric).mean == pytest.approx(difference)
    ratio = overloaded["e2e_s"]["mean"] / steady["e2e_s"]["mean"]
    assert comparison.change(("60",), ("12",), "e2e_s.mean").mean == pytest.approx(ratio - 1, 1e-12)
    assert comparison.estimate(("12",), "steps").mean == steady["steps"]


def test_one_window_applies_to_every_figure(copy):
    report_sweep(copy, html=False, sweep={"window_s": [2, 3]})
    rows = read(copy / "results.csv")
    requests = RunFolder(copy / "2").requests()
    inside = (requests["arrival_s"] >= 2) & (requests["arrival_s"] <= 3)
    premium = inside & (requests["tier"] == "premium")
    expected = {
        "ttft_s.mean": requests["ttft_s"][inside].mean(),
        "mean_latency_parts_s.queue": requests["queue_s"][inside].mean(),
        "tiers.premium.e2e_s.mean": requests["e2e_s"][premium].mean(),
        "output_tokens_per_s": 3200,
    }
    assert {name: float(rows[2][name]) for name in expected} == pytest.approx(expected, rel=0.01)

    figures = {each.name: each.figure for each in draw(compare(copy, window_s=[2, 3]))}
    ttft_s = figures["distributions"].axes[-3].lines[0].get_xdata()
    assert ttft_s.min() == pytest.approx(requests["ttft_s"][inside].min())
    assert ttft_s.max() == pytest.approx(requests["ttft_s"][inside].max())
    titles = [axis.get_title("left") for axis in figures["tiers"].axes]
    assert titles == ["premium"] * 3 + ["standard"] * 3 + ["batch"] * 3


def test_a_window_that_one_run_cannot_fill_loses_only_that_run(copy, capsys):
    assert report_sweep(copy, html=False, sweep={"window_s": [3, 15]})
    assert [bool(row["error"]) for row in read(copy / "results.csv")] == [False] * 3 + [True]
    notices = capsys.readouterr().err
    assert "no request arrived from 3 s to 15 s: job 3" in notices
    assert "cut short by the end of jobs 1, 2" in notices
    with pytest.raises(InputError, match="no request of any run arrived"):
        report_sweep(copy, html=False, sweep={"warmup_s": 100})


@pytest.mark.parametrize(
    "override, shown",
    [
        ("sweep.warmup_s=0", "Steady "),
        ("sweep.window_s=[5,10]", "61 of 61 finished"),
        ("sweep.warmup_s=100", "so the whole run is shown"),
    ],
)
def test_a_single_run_is_shown_over_its_window(override, shown, copy, capsys):
    stored = (copy / "0/summary.json").read_text()
    conclude(compose_setup([*QUIET, override], copy / "0"), json.loads(stored))
    assert shown in "".join(capsys.readouterr())
    assert (copy / "0/summary.json").read_text() == stored


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["sweep.window_s=[5,1]"], "must end after it starts"),
        (["sweep.window_s=[1]"], r"must be \[start,end\]"),
        (["sweep.window_s=[-1,a]"], "the start of sweep.window_s"),
        (["sweep.window_s=[1,2]", "sweep.warmup_s=1"], "not both"),
        (["sweep.metrics=[ttft.p99]"], r"did you mean ttft_s.p99\?"),
        (["sweep.metrics=[tiers.a.goodput]"], r"did you mean tiers.a.goodput_per_s\?"),
    ],
)
def test_wrong_settings_are_refused_before_anything_runs(overrides, message, loads):
    with pytest.raises(InputError, match=message):
        compose_setup(overrides)
    with pytest.raises(InputError, match=message):
        report([loads], overrides)


def test_every_number_of_a_summary_can_be_chosen(loads):
    columns = flatten(compared(read(loads / "0/summary.json")))
    numbers = [name for name, value in columns.items() if type(value) in (int, float)]
    SweepSettings(metrics=numbers)
    of_sessions = flatten(compared(simulate("workload=multi_turn", "workload.requests=20").summary))
    assert set(RUN_METRICS) - {*columns, *of_sessions} == {"capacity.rate_per_s"}
    warnings = sweep_notes.warnings(compare(loads, metrics=["tiers.premum.ttft_s.p99"]))
    assert "did you mean tiers.premium.ttft_s.p99?" in warnings[-1]


def test_seeds_are_pooled_into_one_distribution():
    random = np.random.default_rng(0)
    samples = [random.exponential(1, 500), random.exponential(5, 4000)]
    sketches = []
    for values in samples:
        requests = dict.fromkeys(["arrival_s", "ttft_s", "tpot_s", "e2e_s"], values)
        requests["status"] = np.full(len(values), "finished")
        sketches.append(sketch_latencies(requests, WHOLE_RUN)["ttft_s"])
    shares = stats.ecdf(np.concatenate(samples)).cdf.evaluate(pooled(sketches))
    assert 100 * shares == pytest.approx(PERCENTS, abs=0.5)


def test_what_differs_between_sweeps_shows_and_neither_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = {"a": {"e2e_s.mean": [1.0, 1.1]}}
    first = invent(tmp_path / "first", values, "report=false")
    second = invent(tmp_path / "second", values, "hardware=a100", about={"version": "9.9"})
    before = set(tmp_path.rglob("*"))
    report([first, second], ["sweep.metrics=[e2e_s.mean]"])
    (page,) = tmp_path.rglob("report.html")
    assert {*first.rglob("*"), *second.rglob("*")} <= before
    rows = read(page.with_name("results.csv"))
    assert [row["hardware"] for row in rows] == ["h100", "h100", "a100", "a100"]
    assert "Against h100" in page.read_text()
    assert "different versions of Headway" in page.read_text()


def test_sweeps_are_pooled_only_as_other_seeds_of_the_same_code(tmp_path):
    def sweep(name, code, first_seed):
        values = {"a": {"e2e_s.mean": [1.0, 1.1]}}
        return invent(tmp_path / name, values, about={"policy_hash": code}, first_seed=first_seed)

    first = sweep("first", "aaaa", 0)
    assert compare(first, sweep("more", "aaaa", 2)).keys == []
    assert compare(first, sweep("again", "aaaa", 0)).keys == ["sweep"]
    edited = compare(first, sweep("edited", "bbbb", 2))
    assert edited.keys == ["sweep"]
    assert any("its hashes are aaaa, bbbb" in note for note in sweep_notes.warnings(edited))


@pytest.mark.parametrize(
    "key, values, typed",
    [
        ("policy.token_budget", ["256", "512"], "512"),
        ("kv.host_cache_blocks", ["9", "0"], "0"),
        ("slo.ttft_s", ["1", "2.0"], "2"),
        ("kv.prefix_cache", ["True", "False"], "false"),
    ],
)
def test_a_baseline_may_be_a_number_or_a_boolean(key, values, typed, tmp_path):
    for value, e2e_s in zip(values, [3, 4], strict=True):
        for rate in (4, 8):
            fixed = [f"{key}={value}", f"workload.rate={rate}"]
            invent(tmp_path, {"a": {"e2e_s.mean": [e2e_s]}}, *fixed)
    options = compose_setup([f"sweep.baseline={typed}"]).settings.sweep
    comparison = Comparison([tmp_path], options)
    assert comparison.baseline_name == f"{key.partition('.')[2]}={values[1]}"
    assert [row["E2E"] for row in rows_of(sweep_tables.changes(comparison))] == ["-25.0%"] * 2


def test_a_users_class_competes_with_the_presets_of_another_sweep(tmp_path):
    presets = invent(tmp_path / "presets", {name: {"e2e_s.mean": [2.0, 2.1]} for name in "ab"})
    own = ["policy._target_=mine.Mine", "+policy.alpha=2"]
    mine = invent(tmp_path / "mine", {"a": {"e2e_s.mean": [1.0, 1.1]}}, *own)
    _, rows = sweep_tables.winners(compare(presets, mine, metrics=["e2e_s.mean"]))
    assert rows == [["mine.Mine on a, alpha=2"]]


@pytest.mark.parametrize("summary", ["{", '{"format_version": 1}'])
def test_a_damaged_job_is_named_and_the_rest_reported(summary, copy, capsys):
    (copy / "1/summary.json").write_text(summary)
    lines = (copy / "2/requests.csv").read_text().splitlines(keepends=True)
    (copy / "2/requests.csv").write_text("".join(lines[:100]))
    assert not report_sweep(copy, html=False, sweep={})
    assert [bool(row["error"]) for row in read(copy / "results.csv")] == [False, True, False, False]
    notices = capsys.readouterr().err
    assert "job 1 failed" in notices
    assert "only the summary is used of job 2" in notices


def test_an_earlier_sweeps_jobs_are_left_out_even_of_a_copy(tmp_path):
    invent(tmp_path / "out", {"a": {"e2e_s.mean": [1.0] * 4}})
    command("run", tmp_path, "-m", "policy=vllm,edf", "workload.requests=2", *QUIET)
    copied = shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copyfile)
    assert compare(copied).points == [("vllm",), ("edf",)]
    assert "an earlier sweep's: jobs 2, 3" in sweep_notes.warnings(compare(copied))[-1]

    # This is what is left if the later sweep is interrupted before its second job.
    started = copied / "1/.hydra/overrides.yaml"
    started.write_text(started.read_text().replace("policy=edf", "policy=a"))
    assert compare(copied).earlier == ["1", "2", "3"]


def test_a_capacity_has_its_true_unit_and_says_if_it_has_not_settled(tmp_path):
    found = {"rate_per_s": 2.0, "unit": "conversations/s", "settled": False}
    comparison = compare(invent(tmp_path, {"a": {"capacity": [found]}}))
    (row,) = rows_of(sweep_tables.metrics(comparison, intervals=True))
    assert row["Capacity (sessions/s)"] == "2"
    assert row["Finished"].endswith("~")


def test_no_capacity_is_a_result(tmp_path, capsys):
    def without_capacity(*overrides):
        job = tmp_path / str(len(list(tmp_path.glob("*"))))
        job.mkdir()
        found = {"rate_per_s": None, "binding": ["slo.e2e_s"], "overrides": overrides}
        folder.write_json(job / "capacity.json", found)

    without_capacity("policy=a", "seed=0", "slo.e2e_s=3")
    assert report_sweep(tmp_path, html=True, sweep={})
    assert "no rate meets the SLOs in job 0" in capsys.readouterr().err

    invent(tmp_path, {"a": {"capacity": [{"rate_per_s": 8.0}]}}, "slo.e2e_s=20")
    without_capacity("policy=a", "seed=1", "slo.e2e_s=20")
    assert report_sweep(tmp_path, html=False, sweep={})
    rows = read(tmp_path / "results.csv")
    assert [row["slo.e2e_s"] for row in rows] == ["3", "20", "20"]
    assert (rows[0]["capacity.binding"], rows[0]["error"]) == ("slo.e2e_s", "")
    hopeless, mixed = rows_of(sweep_tables.metrics(compare(tmp_path), intervals=False))
    assert hopeless["Finished"] == "no rate meets slo.e2e_s"
    assert mixed["Capacity (requests/s)"] == "4"


def test_a_change_that_rounds_to_nothing_has_no_sign(tmp_path):
    invent(tmp_path, {"a": {"e2e_s.mean": [1.0, 1.0]}, "b": {"e2e_s.mean": [0.9999, 0.99991]}})
    (row,) = rows_of(sweep_tables.changes(compare(tmp_path, metrics=["e2e_s.mean"])))
    assert row["E2E"] == "0.0%"


def test_limits_are_worded_only_if_they_are_set():
    config = compose_setup(["slo.tpot_s=null", "slo.e2e_s=20"]).settings.config
    assert wording.limits(config) == "TTFT 1 s, E2E 20 s"


def test_a_client_waits_until_its_first_token_in_perfetto(copy):
    run = RunFolder(copy / "2")
    requests = run.requests()
    unseen = np.full(len(requests["id"]), math.nan)
    write_perfetto(run, requests | {"scheduled_s": unseen, "queue_s": unseen})
    events = read(copy / "2/trace.json")["traceEvents"]
    waited_s = [event["dur"] / 1e6 for event in events if event["name"] == "waiting"]
    assert waited_s == pytest.approx(requests["ttft_s"])


def test_runs_of_the_same_arrivals_are_paired_over_the_same_requests(tmp_path):
    """Both meet every SLO, so only their windows could set their goodputs apart."""
    sweep = "policy=fcfs,chunked_prefill seed=1 workload.rate=12 workload.requests=400"
    command("run", tmp_path, "-m", *sweep.split(), *QUIET)
    first, second = Comparison([tmp_path / "out"], SweepSettings()).finished
    assert first.results["steady.window_s"] != second.results["steady.window_s"]
    arrivals = RunFolder(first.path).requests()["arrival_s"]
    start_s = max(run.results["steady.window_s"][0] for run in (first, second))
    for run in (first, second):
        latencies = RunFolder(run.path).requests()["e2e_s"][arrivals >= start_s]
        assert run.paired["e2e_s.mean"] == pytest.approx(latencies.mean())
