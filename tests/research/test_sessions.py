"""Sessions: how files give them, when their turns arrive, what they share, and how long they take.

Every step takes a second here, so a request that finds a seat takes as long as it has tokens.
"""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from engines.clients.prompts import Prompts
from research import InputError
from research.core import Limits
from research.policies import ChunkedPrefill
from research.results.sessions import summarize_sessions
from research.results.tables import Results
from research.results.window import WHOLE_RUN, Window
from research.workloads.job import Tier
from research.workloads.settings import Trace
from research.workloads.shaping import shape_workload
from research.workloads.traces.reader import read_trace
from simulator.actors import simulate
from simulator.cost.step import ConstantCost
from tests.research.test_traces import Words, load
from tests.research.test_workloads import make

SAMPLES = Path(__file__).with_name("sessions")
HEADER = "session,arrival_s,think_s,prompt_tokens,output_tokens\n"
TWO_SESSIONS = HEADER + "a,0,,32,2\nb,1,7,32,1\na,99,3,64,2\nb,20,,64,1\na,,0,96,1\nb,20.5,,96,1\n"


def shaped(path, content=None, **keys):
    if content is not None:
        path = path / "trace"
        path.write_text(content)
    traffic = Trace(path=str(path), **keys)
    trace = read_trace(traffic, Words, {})
    options = {"seed": 0, "tiers": [Tier()], "context_tokens": 10**6, "source": ""}
    return shape_workload(trace.jobs, traffic, timed=trace.timed, **options)


def play(workload):
    policy = ChunkedPrefill(token_budget=10**6)
    record = simulate(workload, policy, Limits(blocks=10**5), ConstantCost(seconds=1))
    return Results(record, workload).requests


def arrivals(*where, **keys):
    return play(shaped(*where, **keys))["arrival_s"].tolist()


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def places(jobs):
    return [(job.session, job.turn) for job in jobs]


def test_a_turn_waits_for_its_think_time_or_else_for_its_own_time(tmp_path):
    requests = play(shaped(tmp_path, TWO_SESSIONS))
    # a ends at 2, thinks for 3, ends at 7. b's last turn is due at 20.5, while one runs until 21.
    assert requests["arrival_s"].tolist() == [0, 1, 5, 20, 7, 21]
    assert requests["turn"].tolist() == [0, 0, 1, 1, 2, 2]
    assert "".join(requests["session"]) == "ababab"


def test_json_lines_give_the_same_sessions(tmp_path):
    names, *lines = (line.split(",") for line in TWO_SESSIONS.splitlines())
    rows = [{k: v for k, v in zip(names, line, strict=True) if v} for line in lines]
    assert arrivals(tmp_path, json_lines(*rows)) == [0, 1, 5, 20, 7, 21]


def test_a_session_keeps_its_pace_wherever_it_is_moved(tmp_path):
    assert arrivals(tmp_path, TWO_SESSIONS, rate=0.01) == [0, 100, 5, 119, 7, 120]
    assert arrivals(tmp_path, TWO_SESSIONS, concurrency=1) == [0, 8, 5, 27, 7, 28]


def test_the_cap_on_pauses_holds_for_both_kinds(tmp_path):
    assert arrivals(tmp_path, TWO_SESSIONS, max_think_s=2) == [0, 1, 4, 4, 6, 7]


def test_a_turn_with_no_time_at_all_gets_the_workloads(tmp_path):
    content = "session,prompt_tokens,output_tokens,think_s\na,5,1,\na,9,1,\na,12,1,1\n"
    assert arrivals(tmp_path, content, think_s=10) == [0, 11, 13]


def test_a_limit_or_a_window_takes_sessions_from_their_beginnings(tmp_path):
    first_four = load(tmp_path, TWO_SESSIONS, requests=4).jobs
    assert places(first_four) == [("a", 0), ("b", 0), ("a", 1), ("a", 2)]
    window = load(tmp_path, TWO_SESSIONS, start_s=0.5, end_s=2).jobs
    assert places(window) == [("b", 0), ("b", 1), ("b", 2)]


def test_a_session_goes_on_across_groups_of_rows_and_past_a_skipped_turn(tmp_path, monkeypatch):
    monkeypatch.setattr("research.workloads.traces.delimited.GROUP_ROWS", 1)
    assert arrivals(tmp_path, TWO_SESSIONS + "a,,1,99,0\na,,4,99,1\n") == [0, 1, 5, 20, 7, 21, 12]


def test_interleaved_sessions_each_keep_one_tenant(tmp_path):
    content = HEADER + "".join(f"{row % 30},0,1,9,1\n" for row in range(90))
    jobs = shaped(tmp_path, content, tenants={"x": 1, "y": 1}).jobs
    assert len({job.tenant for job in jobs}) == 2
    assert len({(job.session, job.tenant) for job in jobs}) == 30


@settings(deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 9), st.integers(1, 3)), min_size=1))
def test_turns_share_what_a_list_of_their_blocks_would(tmp_path_factory, turns):
    """A prompt is the conversation so far, cut short or added to. Lengths are in blocks of 16."""
    content = HEADER + "".join(f"{name},0,1,{16 * new},{16 * out}\n" for name, new, out in turns)
    so_far = {}
    cached = []
    expected = []
    for name, prompt, output in turns:
        blocks = so_far.get(name, [])[:prompt]
        blocks += [object() for _ in range(prompt + output - len(blocks))]
        # The prompt's last token is always computed, and the output's never is.
        hits = sum(any(block is each for each in cached) for block in blocks[: prompt - 1])
        expected.append(16 * hits)
        cached += blocks[:-1]
        so_far[name] = blocks
    requests = play(shaped(tmp_path_factory.mktemp("turns"), content))
    assert requests["cached_tokens"].tolist() == expected


def test_sessions_times_are_of_those_that_began_in_the_window_and_completed(tmp_path):
    requests = play(shaped(tmp_path, TWO_SESSIONS + "c,3,,9,1\nc,,1,9999999,1\n,4,,9,1\n"))
    whole = summarize_sessions(requests, WHOLE_RUN)
    assert (whole["count"], whole["completed"]) == (3, 2)  # c's second turn cannot fit
    assert (whole["completion_s"]["mean"], whole["completion_s"]["max"]) == ((8 + 21) / 2, 21)
    assert (whole["serving_s"]["mean"], whole["serving_s"]["max"]) == ((5 + 3) / 2, 5)
    only_b = summarize_sessions(requests, Window(0.5, 2))
    assert (only_b["count"], only_b["completion_s"]["mean"]) == (1, 21)
    assert summarize_sessions(play(shaped(tmp_path, HEADER + ",0,,9,1\n")), WHOLE_RUN) == {}


def test_aiperfs_later_turns_give_only_their_new_tokens():
    workload = shaped(SAMPLES / "aiperf_turns.jsonl")
    assert places(workload.jobs) == [("s1", 0), ("s1", 1), ("s1", 2), ("s2", 0)]
    requests = play(workload)
    assert requests["prompt_tokens"].tolist() == [1024, 1424, 1674, 1024]
    assert requests["arrival_s"].tolist() == [0, 102, 152.5, 0.1]
    assert requests["cached_tokens"].tolist() == [0, 1120, 1472, 512]


def test_llmservingsims_calls_follow_the_tool_before():
    requests = play(shaped(SAMPLES / "llmservingsim_agents.jsonl"))
    assert "".join(requests["session"]) == "aabb"
    assert requests["arrival_s"].tolist() == [0, 10.5, 5, 26]
    assert requests["cached_tokens"].tolist() == [0, 96, 0, 96]


def weka_call(t, hashes, output=1, **more):
    return {"t": t, "in": 4 * len(hashes) + 13, "out": output, "hash_ids": hashes, **more}


def weka_trace(name, *entries, **more):
    return {"id": name, "models": [], "block_size": 4, "requests": entries, **more}


@pytest.mark.parametrize("inner_clock_s", [0, 30])
def test_a_sub_agent_forks_from_its_parent(tmp_path, inner_clock_s):
    inner = [weka_call(inner_clock_s, [7], 50), weka_call(inner_clock_s + 60, [7])]
    parent = weka_trace(
        "p",
        weka_call(0, [1], 2, api_time=10, stop="tool_use"),
        {"t": 30, "type": "subagent", "agent_id": "x", "requests": inner},
        weka_call(50, [1], think_time=40),
    )
    workload = shaped(
        tmp_path, json_lines(parent, weka_trace("q", weka_call(0, [1]))), concurrency=1
    )
    assert places(workload.jobs) == [("p", 0), ("p/x", 0), ("p/x", 1), ("p", 1), ("q", 0)]
    assert workload.jobs[0].extra == {"api_time": 10, "stop": "tool_use"}
    # It began 20 s after its parent's answer. The client is free only when both have ended.
    assert play(workload)["arrival_s"].tolist() == [0, 22, 90, 42, 91]


@pytest.mark.parametrize("scope, shared", [("local", 0), ("global", 16)])
def test_a_folder_of_traces_shares_hashes_only_if_they_are_global(tmp_path, scope, shared):
    for name in "ab":
        trace = weka_trace(name, weka_call(0, [1, 2, 3, 4]), hash_id_scope=scope)
        (tmp_path / f"{name}.json").write_text(json.dumps(trace, indent=1))
    (tmp_path / "LICENSE").write_text("not a trace")
    assert play(shaped(tmp_path, concurrency=1))["cached_tokens"].tolist() == [0, shared]
    (tmp_path / "c.json").write_text(json.dumps(weka_trace("c", weka_call(0, [1], -1))))
    with pytest.raises(InputError, match=r"c\.json, line 1, column output_tokens: -1 is negative"):
        load(tmp_path)


def test_the_engines_prompts_follow_a_traces_hashes_and_not_the_turn_before(tmp_path):
    trace = weka_trace("a", weka_call(0, [1, 2]), weka_call(9, [1, 3]))
    jobs = load(tmp_path, json.dumps(trace)).jobs
    first, second = map(Prompts(jobs, vocab=10**6, seed=0).of, jobs)
    assert (first[:4] == second[:4], first[4:8] == second[4:8]) == (True, False)


def test_wekas_own_files_have_their_own_totals(data):
    jobs = load(data / "formats/weka").jobs
    totals = {}
    for job in jobs:
        kind = job.session.partition("_00")[0]
        totals[kind] = totals.get(kind, 0) + np.array([job.prompt_tokens, job.output_tokens])
    assert {kind: total.tolist() for kind, total in totals.items()} == {
        "trace_0128": [265_061, 767],
        "trace_0291": [1_576_322, 12_771],
        "trace_0291/agent": [677_797, 6_733],
    }


def test_conversations_of_one_name_stay_apart(tmp_path):
    turns = [{"from": who, "value": "a b"} for who in ("human", "gpt") * 2]
    content = json.dumps([{"id": "x", "conversations": turns}] * 2)
    jobs = load(tmp_path, content).jobs
    assert places(jobs) == [("x", 0), ("x", 1), ("x#2", 0), ("x#2", 1)]
    assert [job.follows for job in jobs] == [None, "0", None, "2"]


BAILIAN = json_lines(
    *(
        {"chat_id": chat, "parent_chat_id": parent, "timestamp": chat - 7}
        | {"input_length": 40, "output_length": 9}
        for chat, parent in [(7, -1), (8, -1), (9, 7)]
    )
)


@pytest.mark.parametrize(
    "content",
    [
        "Timestamp,Session ID,Request tokens,Response tokens\n0,7,40,9\n1,8,40,9\n2,7,40,9\n",
        "arrival_s,session_id,prompt_tokens,output_tokens\n0,7,40,9\n1,8,40,9\n2,7,40,9\n",
        BAILIAN,
    ],
)
def test_a_logs_session_ids_name_turns_and_leave_their_times_alone(tmp_path, content):
    workload = shaped(tmp_path, content)
    assert places(workload.jobs) == [("7", 0), ("8", 0), ("7", 1)]
    assert play(workload)["arrival_s"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "content, message",
    [
        (HEADER + "a,0,,5,1\na,,-1,9,1\n", "line 3, column think_s: '-1' is not a time"),
        (HEADER + "a,0,,5,1\nb,,1,9,1\n", "line 3, column arrival_s: the value is missing"),
        (
            HEADER.replace("session", "session_id") + "a,0,,5,1\na,,1,9,1\n",
            r"line 3, column arrival_s: .* \+workload.columns.session=session_id",
        ),
        (
            json.dumps(weka_trace("a", {"in": 5, "out": 1})),
            "not a valid WEKA record: it has no 't'",
        ),
    ],
)
def test_a_bad_cell_is_located(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


def test_other_columns_are_extra_with_numbers_as_numbers(tmp_path):
    content = "prompt_tokens;output_tokens;Deadline;n;code;note\n5;1;1,5;-3;007;hi\n5;1;;4;e;\n"
    first, second = (job.extra for job in load(tmp_path, content).jobs)
    assert first == {"Deadline": 1.5, "n": -3, "code": "007", "note": "hi"}
    assert (second, type(second["n"])) == ({"n": 4, "code": "e"}, int)

    row = {"prompt_tokens": 5, "output_tokens": 1}
    extra = {"text": "12", "tools": ["ls"]}
    assert load(tmp_path, json_lines(row | extra)).jobs[0].extra == extra
    parquet.write_table(pa.Table.from_pylist([row | extra]), tmp_path / "rows")
    assert load(tmp_path / "rows").jobs[0].extra == extra
    assert load(tmp_path, json_lines(row)).jobs[0].extra is None


def test_the_lower_cap_holds_and_none_is_made_of_an_outputs_length(tmp_path):
    def caps(content, **keys):
        return [
            (job.output_tokens, job.max_tokens) for job in shaped(tmp_path, content, **keys).jobs
        ]

    content = "prompt_tokens,output_tokens,max_tokens\n5,10,20\n5,90,-1\n5,10,500\n"
    assert caps(content) == [(10, 20), (90, None), (10, 500)]
    assert caps(content, max_tokens=50) == [(10, 20), (50, 50), (10, 50)]
    assert caps(content, length_scale=2) == [(20, 40), (180, None), (20, 1000)]
    assert caps("prompt_tokens,max_tokens\n5,9\n", columns={"output_tokens": "max_tokens"}) == [
        (9, None)
    ]
    batch = {"custom_id": "a", "body": {"prompt": "b", "max_tokens": 9}}
    assert caps(json.dumps(batch)) == [(9, None)]


def test_drawn_sessions_have_their_shapes():
    keys = {"think_s": 100, "think_sigma": 0.5, "tool_share": 0.7, "tool_s": 2, "tool_sigma": 1}
    jobs = make(turns=10, turns_sigma=0.4, first_prompt_tokens=777, **keys)
    logs = {"tool_use": [], "end_turn": []}
    for before, job in pairwise(jobs):
        if job.turn:
            assert (job.follows, job.session) == (before.id, before.session)
            logs[before.extra["stop"]].append(np.log(job.think_ns / 1e9))
    logs["turns"] = np.log(np.bincount([int(job.session) for job in jobs]))
    shapes = {"tool_use": (2, 1), "end_turn": (100, 0.5), "turns": (10, 0.4)}
    for name, shape in shapes.items():
        assert (np.exp(np.mean(logs[name])), np.std(logs[name])) == pytest.approx(shape, rel=0.04)
    assert len(logs["tool_use"]) / len(logs["end_turn"]) == pytest.approx(7 / 3, rel=0.05)
    assert {job.prompt_tokens for job in jobs if not job.turn} == {777}


def test_a_session_ends_before_it_outgrows_its_limit():
    jobs = make(requests=4, turns=9, max_session_tokens=330)
    assert [job.prompt_tokens for job in jobs] == [100, 210, 320, 100]


def test_a_session_id_without_a_delay_leaves_mooncakes_requests_as_they_are(tmp_path):
    rows = [
        {"timestamp": 0, "input_length": 1024, "output_length": 5, "hash_ids": [0, 1]},
        {"timestamp": 5000, "input_length": 1536, "output_length": 5, "hash_ids": [0, 1, 2]},
    ]
    named = load(tmp_path, json_lines(*(row | {"session_id": "a"} for row in rows))).jobs
    assert places(named) == [("a", 0), ("a", 1)]
    assert sum(job.prompt_tokens for job in named) == 2560
    unnamed = [job.replace(session="", turn=0) for job in named]
    assert unnamed == load(tmp_path, json_lines(*rows)).jobs


def test_weka_is_told_from_other_wrapped_requests_by_their_keys(tmp_path):
    weka = {"id": "a", "block_size": 4, "requests": [weka_call(0, [1])]}
    assert load(tmp_path, json.dumps(weka)).source.startswith("WEKA")
    wrapped = weka | {"requests": [{"prompt_tokens": 5, "output_tokens": 1}]}
    assert load(tmp_path, json.dumps(wrapped)).source.startswith("native")


@pytest.mark.parametrize("marker", ["NULL", "NA", "n/a", "\\N", "None", float("nan")])
def test_a_marker_of_a_missing_value_reads_as_a_blank(tmp_path, marker):
    def read(blank):
        rows = [(blank, 0, blank), (blank, 1, 2), ("a", 2, blank), ("a", blank, blank)]
        names = HEADER.strip().split(",")
        objects = (dict(zip(names, (*row, 9, 1), strict=True)) for row in rows)
        table = HEADER + "".join(",".join(map(str, row)) + ",9,1\n" for row in rows)
        return [load(tmp_path, content).jobs for content in (table, json_lines(*objects))]

    assert read(marker) == read("")
    assert places(read(marker)[0]) == [("", 0), ("", 0), ("a", 0), ("a", 1)]


@pytest.mark.parametrize("column", ["session", "session_id"])
def test_a_whole_number_names_one_session_however_it_is_written(tmp_path, column):
    names = [1, 1.0, "1.0", "1.1", "1.10"]
    rows = ({column: name, "prompt_tokens": 9, "output_tokens": 1} for name in names)
    jobs = load(tmp_path, json_lines(*rows)).jobs
    assert [job.session for job in jobs] == ["1", "1", "1", "1.1", "1.10"]


def test_a_first_turns_think_time_is_not_read(tmp_path):
    assert arrivals(tmp_path, HEADER + "a,0,-1,9,1\na,,2,12,1\n") == [0, 3]


def test_no_value_of_max_tokens_stops_a_file(tmp_path):
    def read(*caps):
        rows = "".join(f"5,90,{cap}\n" for cap in caps)
        trace = load(tmp_path, f"prompt_tokens,output_tokens,max_tokens\n{rows}")
        assert [job.max_tokens for job in trace.jobs] == [None] * len(caps)
        return trace.notices

    assert read("None", "null", "inf", "NaN", "auto", 0, -1, "0.0") == []
    (notice,) = read("x", 2**31 - 1, 2.5)
    assert "line 2, column max_tokens: 'x' is" in notice


def test_think_times_beside_a_session_id_name_the_key_that_applies_them(tmp_path):
    content = HEADER.replace("session", "session_id") + "a,0,,9,1\na,0.5,2,12,1\n"
    (notice,) = load(tmp_path, content).notices
    assert "+workload.columns.session=session_id" in notice
    assert arrivals(tmp_path, content, columns={"session": "session_id"}) == [0, 3]


@pytest.mark.parametrize("times, noticed", [("9 5 0", True), ("0 9 5", True), ("5 5 NA", False)])
def test_turns_that_go_back_in_time_are_noticed(tmp_path, times, noticed):
    trace = load(tmp_path, HEADER + "".join(f"a,{time},,9,1\n" for time in times.split()))
    assert [job.follows for job in trace.jobs] == [None, "0", "1"]
    assert any("file order" in notice for notice in trace.notices) == noticed


@pytest.mark.parametrize("column", ["session", "session_id"])
def test_sessions_of_one_name_in_two_files_stay_apart(tmp_path, column):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text(
            f"{column},prompt_tokens,output_tokens\n0,5,1\n0,9,1\n"
        )
    assert places(load(tmp_path).jobs) == [("0", 0), ("0", 1), ("0#2", 0), ("0#2", 1)]


def test_traces_of_one_name_in_two_files_share_no_hashes(tmp_path):
    for name in "ab":
        trace = weka_trace("same", weka_call(0, [1, 2, 3, 4]))
        (tmp_path / f"{name}.json").write_text(json.dumps(trace))
    assert play(shaped(tmp_path, concurrency=1))["cached_tokens"].tolist() == [0, 0]
