"""The trace reader: formats, files as people save them, and errors."""

import gzip
import json
import tracemalloc
from datetime import datetime, timedelta

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from research import InputError
from research.core import Limits
from research.policies import FCFS
from research.results.tables import Results
from research.settings import build
from research.workloads.client import Workload
from research.workloads.settings import Trace
from research.workloads.traces import delimited
from research.workloads.traces.reader import read_trace
from simulator.actors import simulate
from simulator.cost.step import ConstantCost

ROWS = [(0.0, 1024, 5), (1.25, 7, 1200), (2000.5, 30, 1)]


class Words:
    """A tokenizer whose ids are the lengths of the words."""

    def encode(self, prompt, special_tokens=True):
        if not isinstance(prompt, str):
            prompt = " ".join(message["content"] for message in prompt)
        return [len(word) for word in prompt.split()]


def load(path, content=None, **options):
    if content is not None:
        path = path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_trace(Trace(path=str(path), **options), Words, {})


def rows(trace):
    return [(job.arrival_ns / 1e9, job.prompt_tokens, job.output_tokens) for job in trace.jobs]


def table(header, time=str, delimiter=",", data=ROWS):
    cells = [header.split(",")]
    cells += [[time(arrival), str(prompt), str(output)] for arrival, prompt, output in data]
    return "".join(delimiter.join(row) + "\n" for row in cells)


def lines(time_key, prompt_key, output_key, scale=1, **more):
    return "".join(
        json.dumps({time_key: t * scale, prompt_key: p, output_key: o, **more}) + "\n"
        for t, p, o in ROWS
    )


def dated(pattern):
    return lambda t: (datetime(2023, 11, 16, 23, 50) + timedelta(seconds=t)).strftime(pattern)


NATIVE, AZURE = "arrival_s,prompt_tokens,output_tokens", "TIMESTAMP,ContextTokens,GeneratedTokens"
CLEAN, JSONL = table(NATIVE), lines(*NATIVE.split(","))
RECORDS = [json.loads(line) for line in JSONL.splitlines()]
SAME = {
    "native": CLEAN,
    "azure_2023": table(AZURE, dated("%Y-%m-%d %H:%M:%S.%f0")).replace("\n", "\r\n").strip(),
    "azure_2024": table(AZURE, dated("%Y-%m-%d %H:%M:%S.%f+00:00")).replace(".000000", ""),
    "iso_z": table(AZURE, dated("%Y-%m-%dT%H:%M:%S.%fZ")),
    "american": table(AZURE, dated("%m/%d/%Y %I:%M:%S.%f %p")),
    "german": table(AZURE, dated("%d.%m.%Y %H:%M:%S,%f"), ";"),
    "epoch_s": table(AZURE, lambda t: str(1_700_000_000 + t)),
    "epoch_ms": table(NATIVE, lambda t: str(int(1e3 * (1_700_000_000 + t)))),
    "burstgpt": table("Timestamp,Request tokens,Response tokens", lambda t: str(t + 5)),
    "vidur": table("arrived_at,num_prefill_tokens,num_decode_tokens"),
    "mooncake": lines("timestamp", "input_length", "output_length", 1e3, hash_ids=[0]),
    "bailian": lines(
        "timestamp", "input_length", "output_length", chat_id=1, parent_chat_id=-1, hash_ids=[0]
    ),
    "llmservingsim": lines("arrival_time_ns", "input_toks", "output_toks", 1e9),
    "jsonl": JSONL,
    "json": json.dumps(RECORDS, indent=2),
    "wrapped_json": json.dumps({"version": 1, "requests": RECORDS}, indent=1),
    "gzip": gzip.compress(JSONL.encode(), mtime=0),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf16": table(NATIVE, delimiter="\t").encode("utf-16"),
    "cp1252": ("Donn\u00e9es\n\n" + CLEAN).encode("cp1252"),
    "decimal_commas": table(NATIVE, lambda t: str(t).replace(".", ","), ";").replace(
        "1024", "1.024"
    ),
    "grouped": CLEAN.replace("1024", '"1,024"').replace("1200", "1200.0"),
    "exponents": table(AZURE, dated("%Y-%m-%d %H:%M:%S.%f")).replace("1024", "1.024E+03"),
    "untidy": "Export,,\n Arrival_S , PROMPT TOKENS,output_tokens,note\n,,,\n"
    + CLEAN.partition("\n")[2].replace("\n", ',"a,b"\n\n'),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_requests(tmp_path, name):
    assert rows(load(tmp_path, SAME[name])) == ROWS


def test_parquet_and_mapped_columns(tmp_path):
    moments = pa.array([int(t * 1e9) for t, _, _ in ROWS], pa.timestamp("ns", "UTC"))
    _, prompts, outputs = zip(*ROWS, strict=True)
    parquet.write_table(pa.table({"at": moments, "in": prompts, "out": outputs}), tmp_path / "log")
    columns = {"arrival_s": "at", "prompt_tokens": "in", "output_tokens": "out"}
    assert rows(load(tmp_path / "log", columns=columns)) == ROWS
    in_ms = table("at,in,out", lambda t: str(t * 1e3))
    assert rows(load(tmp_path, in_ms, columns=columns, time_unit="ms")) == ROWS


def with_tenant(tenant, rows_before=0):
    header = "arrival_s,prompt_tokens,output_tokens,tenant\n"
    return header + "0,10,5,plain\n" * rows_before + f"60,10,5,{tenant}\n"


@pytest.mark.parametrize("rows_before", [0, 30_000])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("tenant", ["M\u00fcller", "\u20ac\u2122\u00bd"])
def test_the_encoding_is_found_however_late_it_shows(tmp_path, tenant, encoding, rows_before):
    content = with_tenant(tenant, rows_before).encode(encoding)
    assert load(tmp_path, content).jobs[-1].tenant == tenant


def test_words_in_a_file_do_not_choose_its_encoding(tmp_path):
    content = "# encoding=cp1252\n" + with_tenant("café", 0)
    assert load(tmp_path, content.encode()).jobs[-1].tenant == "café"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("shift", range(4))
def test_the_sample_never_cuts_a_character(tmp_path, encoding, shift):
    tenant = "\U0001f600" * 20
    content = with_tenant("x" * shift) + f"60,10,5,{tenant}\n" * 4000
    assert load(tmp_path, content.encode(encoding)).jobs[-1].tenant == tenant


def test_a_stray_byte_after_a_bom_does_not_hide_the_first_column(tmp_path):
    content = with_tenant("caf\u00e9", 1).encode("utf-8-sig") + b"120,10,5,M\xfcller\n"
    assert rows(load(tmp_path, content)) == [(0, 10, 5), (60, 10, 5), (120, 10, 5)]


@pytest.mark.parametrize("rows_before", [0, 30_000])
def test_an_undecodable_byte_names_its_line_and_the_setting(tmp_path, rows_before):
    tenant = "\u3001\u65e5\u672c"
    content = with_tenant(tenant, rows_before).encode("shift_jis")
    message = f"line {rows_before + 2}: byte 0x81 .* set workload.encoding"
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)
    assert load(tmp_path, content, encoding="shift_jis").jobs[-1].tenant == tenant


@pytest.mark.parametrize("name", ["klingon", "base64", ""])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(InputError, match=r"workload\.encoding must be a text encoding"):
        build(Trace, {"path": "log.csv", "encoding": name}, "workload")


def test_text_ids_and_labels(tmp_path):
    records = [
        {"id": "=a", "prompt": "two words", "output_tokens": 3, "priority": -1, "tenant": "t"},
        {"prompt_token_ids": [4, 5, 6], "output_tokens": 1},
    ]
    text, ids = load(tmp_path, "\n".join(map(json.dumps, records))).jobs
    assert (text.id, text.token_ids, text.stop_at_eos) == ("=a", (3, 5), True)
    assert (text.priority, text.tenant) == (-1, "t")
    assert (ids.id, ids.token_ids, ids.stop_at_eos) == ("1", (4, 5, 6), False)


def test_conversations_and_openai_batches(tmp_path):
    turns = [
        {"from": who, "value": text}
        for who, text in [("human", "a b"), ("gpt", "c"), ("human", "d"), ("gpt", "e f")]
    ]
    chat = load(tmp_path, json.dumps([{"id": "x", "conversations": turns}])).jobs
    assert [(job.prompt_tokens, job.output_tokens, job.follows) for job in chat] == [
        (2, 1, None),
        (4, 2, "0"),
    ]
    batch = {
        "custom_id": "q",
        "body": {"messages": [{"role": "user", "content": "a b c"}], "max_tokens": 9},
    }
    (job,) = load(tmp_path, json.dumps(batch)).jobs
    assert (job.id, job.prompt_tokens, job.output_tokens) == ("q", 3, 9)


def test_hash_ids_that_differ_only_past_63_bits_share_no_prefix(tmp_path):
    firsts = [7, 2**32 + 7, 2**63 + 7, 2**64 + 7, 2**200, 2**200]
    content = "\n".join(
        json.dumps(
            {"timestamp": at * 1000, "input_length": 1025, "output_length": 2, "hash_ids": [id, 8]}
        )
        for at, id in enumerate(firsts)
    )
    workload = Workload(load(tmp_path, content).jobs)
    record = simulate(workload, FCFS(), Limits(blocks=1000), ConstantCost(seconds=0.01))
    assert Results(record, workload).requests["cached_tokens"].tolist() == [0, 0, 0, 0, 0, 1024]


def test_failed_calls_are_skipped_with_a_count(tmp_path):
    trace = load(tmp_path, CLEAN + "3000,0,0\n")
    assert rows(trace) == ROWS
    assert "4 rows, 1 skipped" in trace.source


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("1200", "-3"), "trace, line 3, column output_tokens: '-3' is negative"),
        (CLEAN.replace(",7,", ",,"), "line 3, column prompt_tokens: the value is missing"),
        (
            CLEAN.replace(",7,", ",7.5,"),
            "line 3, column prompt_tokens: '7.5' is not a whole number",
        ),
        (
            CLEAN.replace(",7,", ",0,"),
            "line 3, column prompt_tokens: a prompt needs at least one token",
        ),
        (CLEAN.replace("1.25", "nan"), "line 3, column arrival_s: 'nan' is not a number"),
        (CLEAN.replace("1.25", "-1"), "line 3, column arrival_s: -1 is negative"),
        (CLEAN.replace("1024", "1,024"), "line 2 has 4 cells under 3 columns"),
        (CLEAN.replace("1024", "9" * 30), "above the limit"),
        (CLEAN + '1,"2', "line 5: its quotes are broken"),
        (JSONL.replace("1200", "true"), "line 2, column output_tokens: True is not a number"),
        (JSONL + '{"arrival_s": ', "line 4, column"),
        (json.dumps(RECORDS)[:-1], "bad JSON|not closed"),
        (
            "id,prompt_tokens,output_tokens\na,1,1\na,1,1",
            "line 3, column id: 'a' is also the id on line 2",
        ),
        ("id,prompt_tokens,output_tokens\na,1,1\nb,1,1\nTotal,2,2", "line 4 is a 'Total' row"),
        (table(AZURE), "set workload.time_unit"),
        (AZURE + "\n01/02/2024 10:00,1,1\n02/02/2024 10:00,1,1", "set workload.day_first"),
        (AZURE + "\n2024-01-02 10:00,1,1\n2024-01-02 10:00Z,1,1", "with a zone"),
        (NATIVE.replace(",", ";") + "\n1,250;1;1", "set workload.decimal"),
        (table("timestamp,prompt_tokens,output_tokens"), "looks like arrival times"),
        (table("a,b,c"), "no known format; its columns seem to be 'a, b, c'"),
        (NATIVE, "no requests"),
        ("", "no requests"),
        (CLEAN.encode("utf-16")[:-1], "line 4: .* set workload.encoding"),
        (JSONL.encode("utf-32-be"), "set workload.encoding"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot read"),
    ],
)
def test_errors_name_the_place_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


@settings(max_examples=150)
@given(
    data=st.lists(
        st.tuples(
            st.integers(0, 400).map(lambda n: n / 4), st.integers(1, 10**6), st.integers(1, 9)
        ),
        min_size=1,
        max_size=30,
    ),
    delimiter=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    start=st.sampled_from([0, 10]),
    first=st.sampled_from([None, 1, 5]),
)
def test_windows_of_unsorted_files_match_filtering_in_memory(
    tmp_path_factory, data, delimiter, encoding, start, first
):
    origin = min(t for t, _, _ in data)
    inside = [index for index, row in enumerate(data) if start <= row[0] - origin < 60]
    earliest = sorted(inside, key=lambda index: data[index][0])[:first]
    chosen = [data[index] for index in sorted(earliest)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "GROUP_ROWS", 4)
        content = table(NATIVE, delimiter=delimiter, data=data).encode(encoding)
        options = {"start_s": start, "end_s": 60, "requests": first}
        if not chosen:
            with pytest.raises(InputError, match="no requests in the window"):
                load(tmp_path_factory.getbasetemp(), content, **options)
            return
        got = rows(load(tmp_path_factory.getbasetemp(), content, **options, speedup=2))
    assert got == [((t - min(chosen)[0]) / 2, p, o) for t, p, o in chosen]


@settings(max_examples=400)
@given(
    name=st.sampled_from(sorted(SAME)),
    at=st.integers(0, 300),
    cut=st.integers(0, 3),
    junk=st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b"[", b"e99", b"-", b"null"]),
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(tmp_path_factory, name, at, cut, junk):
    content = SAME[name] if isinstance(SAME[name], bytes) else SAME[name].encode()
    at %= len(content)
    try:
        jobs = load(tmp_path_factory.getbasetemp(), content[:at] + junk + content[at + cut :]).jobs
    except InputError as error:
        assert "trace" in str(error)
    else:
        assert all(
            job.prompt_tokens > 0 and job.output_tokens > 0 and job.arrival_ns >= 0 for job in jobs
        )


def test_a_window_does_not_hold_the_file(tmp_path):
    def peak_bytes(count):
        path = tmp_path / f"{count}.csv"
        path.write_text(table(NATIVE, data=[(n, 100, 10) for n in range(count)]))
        tracemalloc.start()
        assert len(load(path, start_s=100, end_s=200).jobs) == 100
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(200_000) < 1.2 * peak_bytes(50_000)


@pytest.mark.parametrize(
    "name, count, prompt, output, span_s",
    [
        ("azure/AzureLLMInferenceTrace_conv.csv", 19_366, 22_361_870, 4_088_665, 3501.721937),
        ("azure/AzureLLMInferenceTrace_code.csv", 8_819, 18_059_974, 245_896, 3435.948056),
        (
            "vidur/arxiv_summarization_stats_llama2_tokenizer_filtered_v2.csv",
            28_257,
            73_131_321,
            8_234_948,
            0,
        ),
        ("mooncake/conversation_trace.jsonl", 12_031, 144_793_823, 4_122_048, 3536.999),
    ],
)
def test_public_traces_have_their_published_totals(data, name, count, prompt, output, span_s):
    times, prompts, outputs = zip(*rows(load(data / "traces" / name)), strict=True)
    assert (len(times), sum(prompts), sum(outputs), max(times)) == (count, prompt, output, span_s)


def test_every_public_trace_loads_and_vidurs_copy_equals_azures(data):
    loaded = {path.name: rows(load(path)) for path in (data / "traces").rglob("*.*")}
    assert len(loaded) >= 9
    assert loaded["splitwise_conv.csv"] == loaded["AzureLLMInferenceTrace_conv.csv"]


def test_a_short_row_that_begins_like_a_comment_is_a_request_if_it_has_lengths(tmp_path):
    content = "id,prompt_tokens,output_tokens,tenant\n#1,10,5\n# on May 3, 2024\n#2,10,5,a\n"
    assert [job.id for job in load(tmp_path, content).jobs] == ["#1", "#2"]


def test_a_message_in_parts_is_read_as_their_text(tmp_path):
    def request(*parts):
        messages = [{"role": "assistant", "content": None}, {"role": "user", "content": parts}]
        return json.dumps({"custom_id": "a", "body": {"messages": messages, "max_tokens": 8}})

    text = {"type": "text", "text": "Name a river."}
    (job,) = load(tmp_path, request(text, text)).jobs
    assert job.token_ids == (4, 1, 6, 4, 1, 6)
    with pytest.raises(InputError, match=r"line 1.*only text can be measured"):
        load(tmp_path, request(text, {"type": "image_url", "image_url": {"url": "x"}}))


def test_json_lines_may_hold_what_only_python_writes(tmp_path):
    rows = [{"prompt_tokens": 5, "output_tokens": 2, "limit": x} for x in (float("inf"), 2**70)]
    jobs = load(tmp_path, "\n".join(map(json.dumps, rows))).jobs
    assert [job.extra["limit"] for job in jobs] == [float("inf"), 2**70]
