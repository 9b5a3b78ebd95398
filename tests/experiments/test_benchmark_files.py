"""The files of load generators and gateways, against the totals that each tool recorded."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from experiments import simulate
from experiments.accuracy.correction.holdout import check_requests
from experiments.accuracy.correction.replays import Replay
from experiments.accuracy.scores import score
from experiments.backends.simulator import SimulatorBackend
from research import InputError
from research.workloads.settings import Trace
from research.workloads.traces import objects, text
from research.workloads.traces.reader import read_runs, read_trace
from tests.experiments.test_logs import LOG, measure, written

FILES = Path(__file__).parent / "benchmark_files"


def objects_in(name):
    return [json.loads(line) for line in (FILES / name).read_text().splitlines()]


def as_lines(values):
    return "".join(json.dumps(value) + "\n" for value in values)


def read(path, **keys):
    return read_runs(Trace(path=str(FILES / path), **keys), None, {}, 0, measuring=True)


def totals(trace):
    """Of the measured requests: their count, tokens in and out, and mean TTFT and E2E in ms."""
    ttft_s, e2e_s = np.array(trace.latencies).T
    jobs = [job for job, seconds in zip(trace.jobs, e2e_s, strict=True) if seconds > 0]
    tokens = [sum(job.prompt_tokens for job in jobs), sum(job.output_tokens for job in jobs)]
    return [len(jobs), *tokens, np.nanmean(ttft_s) * 1e3, np.nanmean(e2e_s) * 1e3]


def replay(path, step_s=0.01, **keys):
    """The result of a replay on a server whose every step takes so long."""
    workload = {"preset": "trace", "path": str(FILES / path), **keys}
    return simulate("fcfs", hardware={"preset": "constant", "step_s": step_s}, workload=workload)


def times(result, name):
    return np.array(result.requests[name].to_pylist())


COUNTS = ("completed", "total_input_tokens", "total_output_tokens")


def test_vllms_runs_have_its_totals():
    for trace, own in zip(read("vllm.json"), objects_in("vllm.json"), strict=True):
        expected = [own[key] for key in (*COUNTS, "mean_ttft_ms", "mean_e2el_ms")]
        assert totals(trace) == pytest.approx(expected, rel=1e-9)
    (trace,) = read("vllm_0_26.json")
    assert totals(trace)[:4] == pytest.approx([6, 3324, 406, 35.7438539999985], rel=1e-9)
    assert trace.jobs[-1].arrival_ns == 374_097_869


def test_without_latencies_the_gaps_between_chunks_give_them(tmp_path):
    """vLLM 0.26 has no such list. A chunk of several tokens leaves fewer gaps than tokens."""
    own = objects_in("vllm.json")[0]
    del own["latencies"]
    own["itls"] = [[sum(gaps[:3]), *gaps[3:]] for gaps in own["itls"]]
    (run,) = measure(written(tmp_path, json.dumps(own, indent=2)))
    assert run.measured["e2e_s"].mean() * 1e3 == pytest.approx(own["mean_e2el_ms"])
    assert np.nanmean(run.measured["tpot_s"]) * 1e3 == pytest.approx(own["mean_tpot_ms"])


def test_sglangs_runs_have_its_totals():
    *streamed, whole = zip(read("sglang.jsonl"), objects_in("sglang.jsonl"), strict=True)
    for trace, own in streamed:
        expected = [own[key] for key in (*COUNTS, "mean_ttft_ms")]
        assert totals(trace)[:4] == pytest.approx(expected, rel=1e-9)
        # Its own E2E runs on to the end of the stream, which the lists do not record.
        assert totals(trace)[4] == pytest.approx(own["mean_e2e_latency_ms"], abs=0.1)
    trace, own = whole
    ttft_s, e2e_s = np.array(trace.latencies).T
    assert np.isnan(ttft_s).all()
    assert e2e_s.mean() * 1e3 == pytest.approx(own["mean_e2e_latency_ms"], abs=0.1)


@pytest.mark.parametrize("name", ["guidellm_sweep.json", "guidellm_turns.json"])
def test_guidellms_benchmarks_have_its_totals(name):
    for trace, benchmark in zip(read(name), objects_in(name)[0]["benchmarks"], strict=True):
        own = {metric: values["successful"] for metric, values in benchmark["metrics"].items()}
        tokens = [own[f"{kind}_token_count"]["total_sum"] for kind in ("prompt", "output")]
        means = [own["time_to_first_token_ms"]["mean"], own["request_latency"]["mean"] * 1e3]
        assert totals(trace) == pytest.approx([own["request_totals"], *tokens, *means], rel=1e-9)


@pytest.mark.parametrize("name", ["aiperf_closed", "aiperf_turns", "aiperf_cancelled"])
def test_aiperfs_records_have_its_totals(name):
    (own,) = objects_in(f"{name}/profile_export_aiperf.json")
    keys = ("request_count", "total_isl", "total_osl", "time_to_first_token", "request_latency")
    (trace,) = read(name)
    assert totals(trace) == pytest.approx([own[key]["avg"] for key in keys], rel=1e-9)


def test_litellms_log_has_the_usage_that_its_caller_got():
    (trace,) = read("litellm.jsonl")
    lengths = [(job.prompt_tokens, job.output_tokens) for job in trace.jobs]
    assert lengths == [(34, 7), (36, 4), (34, 24), (35, 9)]
    # Its `response_time` is to the first token of a streamed call, and to the end of any other.
    _, whole, first, second, _, third = objects_in("litellm.jsonl")
    ttft_s, e2e_s = np.array(trace.latencies).T
    own_s = [call["response_time"] for call in (whole, first, second, third)]
    assert [e2e_s[0], *ttft_s[1:]] == pytest.approx(own_s, abs=2e-6)
    assert np.isnan(ttft_s[0])
    notices = "\n".join(trace.notices)
    assert "1 that failed, 1 that were answered from LiteLLM's cache" in notices
    assert "1 of 4 requests have no TTFT" in notices
    assert "found 35% of these prompts' tokens in its cache" in notices


def test_litellms_table_of_spend_logs_reads_as_its_objects_do(tmp_path):
    header = "request_id;call_type;prompt_tokens;completion_tokens;startTime;endTime;"
    day = "2025-01-31 09:00:"
    content = f"""{header}completionStartTime;model;cache_hit;status
        a;acompletion;30;5;{day}01.5;{day}02.5;{day}01.75;m;None;success
        b;acompletion;30;5;{day}03;{day}03;{day}03;m;True;success
        c;acompletion;0;0;{day}04;{day}05;;m;False;failure
        d;aembedding;9;0;{day}04;{day}05;{day}05;e;False;success
        e;acompletion;40;6;{day}01;{day}04;{day}04;m;False;success"""
    (trace,) = read(written(tmp_path, content))
    assert [job.arrival_ns for job in trace.jobs] == [500_000_000, 0]
    assert np.array_equal(trace.latencies, [(0.25, 1), (np.nan, 3)], equal_nan=True)


def test_only_the_requests_that_were_measured_are_compared():
    (run,) = measure(FILES / "litellm.jsonl")
    predicted = run.predict(run.profile())
    streamed_s = predicted["ttft_s"][1:].mean()
    assert streamed_s != pytest.approx(predicted["ttft_s"].mean())
    mean = score(run.measured, predicted)["ttft_s"]["mean"]
    assert mean["predicted"] == pytest.approx(streamed_s)


def test_a_warm_up_is_no_failure_that_would_stop_a_calibration():
    (run,) = measure(FILES / "guidellm_turns.json")
    assert np.isnan(run.measured["e2e_s"]).sum() == 5
    with pytest.raises(InputError, match=r"too few requests .* 10 finished"):
        check_requests(Replay(run, run.profile()))


def check(path, *overrides):
    (run,) = measure(path, *overrides)
    check_requests(Replay(run, run.profile()))


def test_failures_stop_a_calibration_unless_they_are_left_out(tmp_path):
    own = objects_in("vllm.json")[0]
    own |= {key: value * 8 for key, value in own.items() if isinstance(value, list)}
    own["start_times"] = list(range(100, 140))
    own["output_lens"][-4:] = [0] * 4
    check(written(tmp_path, json.dumps(own)))
    own["output_lens"][0] = 0
    path = written(tmp_path, json.dumps(own))
    with pytest.raises(InputError, match=r"5 of the 40 requests .* did not finish"):
        check(path)
    check(path, "+workload.where.status=success")
    assert measure(path, "+workload.end_s=30")[0].lost == 1
    assert measure(path, "+workload.start_s=30")[0].lost == 4


def test_only_requests_that_failed_or_were_cancelled_are_lost(tmp_path):
    """A warm-up, a hit in a gateway's cache and the end of a benchmark's time are no failures."""
    for name in ("vllm.json", "sglang.jsonl"):
        failed = [len(own["errors"]) - own["completed"] for own in objects_in(name)]
        assert [trace.lost for trace in read(name)] == failed
    for name in ("aiperf_closed", "aiperf_cancelled"):
        (own,) = objects_in(f"{name}/profile_export_aiperf.json")
        about = [each["metadata"] for each in objects_in(f"{name}/profile_export.jsonl")]
        sent = sum(each["benchmark_phase"] == "profiling" for each in about)
        assert read(name)[0].lost == sent - own["request_count"]["avg"]
    for name in ("guidellm_sweep.json", "guidellm_turns.json"):
        errored = [len(own["requests"]["errored"]) for own in objects_in(name)[0]["benchmarks"]]
        assert [trace.lost for trace in read(name)] == errored
    assert read("litellm.jsonl")[0].lost == 1
    assert read(written(tmp_path, LOG + "2,10,0,,\n"))[0].lost == 1


@pytest.mark.parametrize(
    "recorded, overrides, notice",
    [
        ({}, [], None),
        ({}, ["workload.concurrency=2"], None),
        ({"model_id": "/models/smollm2-135m-instruct/"}, [], None),
        ({"model_id": "Qwen/Qwen3-8B"}, [], "the server's model was Qwen/Qwen3-8B"),
        ({}, ["workload.concurrency=16"], "was sent 2 at a time, but is simulated with"),
        ({"spec_decode_acceptance_length": 2.5}, [], "a step gave 2.5 for each request"),
    ],
)
def test_settings_that_the_file_contradicts_get_a_notice(tmp_path, recorded, overrides, notice):
    path = written(tmp_path, json.dumps(objects_in("vllm.json")[1] | recorded))
    (run,) = measure(path, "model=smollm2_135m", *overrides)
    notices = [text for text in run.setup.notices if "are left out" not in text]
    assert [notice in text for text in notices] == ([True] if notice else [])


def test_a_log_of_several_models_is_compared_one_at_a_time(tmp_path):
    calls = objects_in("litellm.jsonl")
    calls[2]["model"] = "org/other"
    calls[2]["metadata"]["user_api_key_team_id"] = "blue"
    path = written(tmp_path, as_lines(calls))
    with pytest.raises(InputError, match=r"went to 2 models .*workload\.where\.model=NAME"):
        measure(path)
    assert any("all are replayed" in text for text in replay(path).summary["run"]["notices"])
    tenant = "+workload.columns.tenant=metadata.user_api_key_team_id"
    (run,) = measure(path, "+workload.where.model=org/other", tenant)
    assert [(job.prompt_tokens, job.tenant) for job in run.workload.jobs] == [(36, "blue")]
    (run,) = measure(path, "+workload.where.metadata.user_api_key_team_id=[red,blue]")
    assert run.measured["ttft_s"] == pytest.approx([calls[2]["response_time"]], abs=2e-6)


@pytest.mark.parametrize(
    "name, run, cap",
    [
        ("vllm.json", 2, 2),
        ("sglang.jsonl", 2, 2),
        ("guidellm_sweep.json", 1, 1),
        ("guidellm_sweep.json", 2, 3),
        ("aiperf_closed", 1, 2),
    ],
)
def test_a_closed_loop_sends_as_each_answer_comes(name, run, cap):
    result = replay(name, where={"run": run})
    sent, ended = (np.sort(times(result, column)) for column in ("arrival_s", "finished_s"))
    assert sent.tolist() == [*[0] * cap, *ended[:-cap]]


def test_a_closed_loop_keeps_the_order_in_which_it_began():
    """AIPerf lists its first two requests as they ended, which is the other way round."""
    result = replay("aiperf_closed", concurrency=1)
    by_start = times(result, "prompt_tokens")[np.argsort(times(result, "arrival_s"))]
    assert by_start.tolist()[:3] == [107, 88, 65]


def test_a_rate_with_a_cap_is_held_back_only_in_a_comparison_with_a_slow_server():
    def sent_and_ended(step_s):
        keys = ["+workload.where.run=3", "hardware=constant", f"hardware.step_s={step_s}"]
        (run,) = measure(FILES / "vllm.json", *keys)
        requests = SimulatorBackend(run.setup).simulate(run.workload).requests
        return requests["arrival_s"], np.sort(requests["finished_s"])

    own = objects_in("vllm.json")[2]
    due_s = np.subtract(own["start_times"], own["queue_times"])
    due_s -= due_s[0]
    sent_s, _ = sent_and_ended(1e-4)
    assert sent_s == pytest.approx(due_s, abs=1e-6)
    sent_s, ended_s = sent_and_ended(1)
    assert sent_s == pytest.approx([*due_s[:2], *ended_s[:-2]], abs=1e-6)

    result = replay("vllm.json", step_s=1, where={"run": 3})
    assert times(result, "arrival_s") == pytest.approx(due_s, abs=1e-6)
    assert "had at most 2 requests in flight" in result.summary["run"]["notices"][0]


def test_without_start_times_arrivals_are_drawn_at_the_recorded_rate(tmp_path):
    own = objects_in("sglang.jsonl")[0]
    many = {key: value * 100 if isinstance(value, list) else value for key, value in own.items()}
    result = replay(written(tmp_path, json.dumps(many)))
    gaps_s = np.diff(times(result, "arrival_s"))
    assert (gaps_s.mean(), gaps_s.std()) == pytest.approx((0.5, 0.5), rel=0.15)
    assert "drawn at its recorded 2/s" in result.summary["run"]["notices"][0]
    assert result.summary["sessions"] == {}


def test_turns_keep_their_pauses_and_share_their_history():
    first, _, _, second, _, _ = objects_in("aiperf_turns/profile_export.jsonl")
    pause_ns = second["metadata"]["request_start_ns"] - first["metadata"]["request_end_ns"]
    result = replay("aiperf_turns")
    pause_s = times(result, "arrival_s")[3] - times(result, "finished_s")[0]
    assert pause_s == pytest.approx(pause_ns / 1e9, abs=1e-6)
    assert times(result, "cached_tokens").tolist() == [0, 0, 0, 32, 32, 32]
    assert replay("aiperf_closed").summary["sessions"] == {}


def test_each_run_of_a_file_or_a_folder_is_measured_at_its_own_pace(tmp_path):
    for number, result in enumerate(objects_in("vllm.json")):
        written(tmp_path, json.dumps(result), f"{number}.json")
    for path in (FILES / "vllm.json", tmp_path):
        runs = measure(path)
        assert [run.workload.concurrency for run in runs] == [None, 2, 2]
        assert runs[1].name == f"{path}, run 2 (2 at a time)"
        assert runs[1].setup.workload().jobs == runs[1].workload.jobs
    runs = measure(tmp_path, "+workload.where.run=[1,3]", "workload.concurrency=5")
    assert [(len(run.workload.jobs), run.workload.concurrency) for run in runs] == [(5, 5), (6, 5)]


def test_records_without_their_summary_say_that_the_pace_is_unknown(tmp_path):
    shutil.copy(FILES / "aiperf_closed/profile_export.jsonl", tmp_path)
    (trace,) = read(tmp_path)
    assert trace.pace is None
    assert any("set workload.concurrency" in text for text in trace.notices)


def test_neither_small_groups_nor_a_long_line_change_a_run(monkeypatch):
    def contents(name):
        return [(each.jobs, repr(each.latencies), each.source, each.notices) for each in read(name)]

    names = ["vllm.json", "guidellm_turns.json", "aiperf_turns", "litellm.jsonl"]
    before = [contents(name) for name in names]
    monkeypatch.setattr(objects, "GROUP_OBJECTS", 2)
    monkeypatch.setattr(text, "MAX_LINE_CHARS", 500)
    assert [contents(name) for name in names] == before


@pytest.mark.parametrize(
    "name, keys, message",
    [
        ("vllm_totals.json", {}, "line 1: it has totals and no requests.* --save-detailed"),
        ("sglang_totals.jsonl", {}, "line 1: it has totals and no requests.* --output-details"),
        ("aiperf_closed/profile_export_aiperf.json", {}, "give the profile_export.jsonl"),
        ("guidellm_sampled.json", {}, "only 2 of its 6 requests; run it without sample_size"),
        ("vllm.json", {}, r"has 3 runs; .*where.run=NUMBER \(1: 2/s; 2: 2 at a time; 3: 6/s"),
        ("vllm.json", {"where": {"run": 4}}, "no row has run=4.* its run is '1', '2', '3'"),
        ("litellm.jsonl", {"where": {"modle": "a"}}, "no column 'modle' for workload.where"),
        ("litellm.jsonl", {"where": {"status": "failure"}}, "no requests, only 1 that failed"),
        ("vllm_0_26.json", {"columns": {"tenant": "team"}}, "no column 'team' for workload.col"),
    ],
)
def test_a_file_that_cannot_be_replayed_says_what_to_do(name, keys, message):
    with pytest.raises(InputError, match=message):
        read_trace(Trace(path=str(FILES / name), **keys), None, {})


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("ttfts", [0.1] * 3 + [-1, 0.1], ", request 4, column ttfts: -1 is not above 0"),
        ("input_lens", [9, "many", 9, 9, 9], ", request 2, column input_lens: 'many' is not a"),
        ("ttfts", [0.1], ": input_lens has 5 values, and ttfts has 1"),
        ("request_rate", "fast", ": in request_rate, 'fast' is not a number"),
        ("burstiness", "high", ": in burstiness, 'high' is not a number"),
        ("start_times", ["soon"] * 5, ": in start_times, 'soon' is not a number"),
        ("max_concurrency", -2, ": its concurrency -2 is negative"),
        ("input_lens", None, ": it has totals .* That is run 2; .workload.where.run"),
    ],
)
def test_a_bad_value_in_a_run_is_located(tmp_path, key, value, message):
    result = objects_in("vllm.json")[0]
    path = written(tmp_path, as_lines([result, result | {key: value}]), "bench.json")
    with pytest.raises(InputError, match=rf"bench\.json, line 2{message}"):
        read(path)


@pytest.mark.parametrize("name, key", [("vllm.json", "start_times"), ("sglang.jsonl", "ttfts")])
def test_times_given_as_text_are_read_as_numbers(tmp_path, name, key):
    result = objects_in(name)[0]
    as_text = result | {key: list(map(str, result[key]))}
    (one,) = read(written(tmp_path, as_lines([result]), name))
    (other,) = read(written(tmp_path, as_lines([as_text]), name))
    assert totals(one) == totals(other)
    assert [job.arrival_ns for job in one.jobs] == [job.arrival_ns for job in other.jobs]


def places_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from places_in(item, (*path, key))


@settings(max_examples=150, deadline=None)
@given(
    name=st.sampled_from(
        [
            "vllm.json",
            "sglang.jsonl",
            "guidellm_turns.json",
            "aiperf_turns/profile_export.jsonl",
            "litellm.jsonl",
        ]
    ),
    at=st.integers(0, 10_000),
    junk=st.sampled_from([None, "", "x", -1, 0, 1e300, float("nan"), True, [], [[]], {}, {"a": 1}]),
)
def test_a_damaged_record_is_read_or_refused_but_never_crashes(tmp_path_factory, name, at, junk):
    values = objects_in(name)
    places = list(places_in(values))[1:]
    *path, last = places[at % len(places)]
    holder = values
    for key in path:
        holder = holder[key]
    holder[last] = junk
    try:
        traces = read(written(tmp_path_factory.getbasetemp(), as_lines(values), "damaged"))
    except InputError as error:
        assert "damaged" in str(error)
    else:
        assert not any(seconds <= 0 for each in traces for row in each.latencies for seconds in row)


ROWS = [(0, 10, 1), (500_000_000, 20, 2)]
NESTED = [
    {"At": 1.5, "usage": {"In": 10, "gen_ai.out": 1}, "model": "a", "tags": ["x", "y"]},
    {"At": 1.0, "usage": {"In": 99, "gen_ai.out": 9}, "model": "b", "tags": []},
    {"At": 2.0, "usage": {"In": 20, "gen_ai.out": 2}, "model": "A", "tags": ["y"]},
]
ARRAYS = {
    "at": [1.5, 1.0, 2.0],
    "usage": {"in": [10, 99, 20], "gen_ai.out": [1, 9, 2]},
    "model": ["a", "b", "a"],
    "tags": [["y"], [], ["y"]],
    "percentiles": [50, 99],
}


@pytest.mark.parametrize("where", [{"model": "a"}, {"tags": "y", "model": ["a", "b"], "no": None}])
@pytest.mark.parametrize("form", ["lines", "wrapped", "arrays", "parquet", "csv"])
def test_columns_and_filters_reach_nested_keys_and_parallel_arrays(tmp_path, form, where):
    contents = {
        "lines": as_lines(NESTED),
        "wrapped": json.dumps({"calls": NESTED}),
        "arrays": json.dumps(ARRAYS),
        "csv": "at,usage.in,usage.gen_ai.out,Model,tags\n1.5,10,1,a,y\n1,99,9,b,\n2,20,2, a ,y",
    }
    path = written(tmp_path, contents.get(form, ""))
    if form == "parquet":
        parquet.write_table(pa.Table.from_pylist(NESTED), path)
    columns = {"arrival_s": "at", "prompt_tokens": "usage.in", "output_tokens": "usage.gen_ai.out"}
    trace = read_trace(Trace(path=str(path), columns=columns, where=where, time_unit="s"), None, {})
    assert [(job.arrival_ns, job.prompt_tokens, job.output_tokens) for job in trace.jobs] == ROWS
    assert trace.source.endswith("2 rows, and 1 left out by workload.where")
