"""Measured logs: read as any workload is, with their latencies checked."""

import numpy as np
import pytest

from experiments.accuracy.sources import read_measurements
from experiments.config.compose import compose_setup
from research import InputError
from tests.experiments.support import simulate

LOG = """arrival_s,prompt_tokens,output_tokens,ttft_s,e2e_s
0.25,374,44,0.049,0.452
1.0,1200,109,0.09,0.972
1.75,879,55,0.074,0.54
"""


def measure(path, *overrides):
    setup = compose_setup([f"validate.runs={path}", *overrides], command="validate")
    return read_measurements(str(path), setup)


def written(folder, content, name="log.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


IN_MS = "arrival_s,prompt_tokens,output_tokens,ttft_s,e2e_s\n" + (
    "0.25,374,44,49,452\n1.0,1200,109,90,972\n1.75,879,55,74,540\n"
)
SAME = {
    "semicolons": (LOG.replace(",", ";").replace(".", ","), []),
    "tabs": (LOG.replace(",", "\t").encode("utf-16"), []),
    "untidy": ("Export\n\n" + LOG.upper().replace("\n", "\r\n,,,,\r\n"), []),
    "failed": (LOG.replace("1.0,", "0.5,10,0,-1,-1\n1.0,"), []),
    "times": (
        "arrival_s,prompt_tokens,output_tokens,first,last\n"
        "0.25,374,44,0.299,0.702\n1.0,1200,109,1.09,1.972\n1.75,879,55,1.824,2.29",
        ["+workload.columns={first_token_s:first,finished_s:last}"],
    ),
    "window": (LOG + "60,10,5,1,2\n", ["+workload.end_s=10"]),
    "mapped": (
        IN_MS.replace("ttft_s,e2e_s", "first,last"),
        ["+workload.columns={ttft_s:first,e2e_s:last}", "+workload.latency_unit=ms"],
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_a_log_reads_as_any_workload_does(tmp_path, name):
    content, overrides = SAME[name]
    (run,) = measure(written(tmp_path, content), *overrides)
    assert [job.arrival_ns for job in run.workload.jobs] == [0, 750_000_000, 1_500_000_000]
    assert run.measured["ttft_s"] == pytest.approx([0.049, 0.09, 0.074])
    assert run.measured["tpot_s"] == pytest.approx([0.403 / 43, 0.882 / 108, 0.466 / 54])
    assert run.setup.notices == []


@pytest.mark.parametrize(
    "content, message",
    [
        (LOG.replace("0.09,0.972", "-1,-1"), ", line 3, column ttft_s: '-1' is not above 0"),
        (LOG.replace("0.074,0.54", "0,0"), ", line 4, column ttft_s: '0' is not above 0"),
        (LOG.replace("0.972", "slow"), ", line 3, column e2e_s: 'slow' is not a number"),
        (LOG.replace("0.972", "1797000000"), ", line 3, column e2e_s: .* too long"),
        (LOG.replace("ttft_s,e2e_s", "e2e_s,ttft_s"), ", line 2, column ttft_s: .* swapped"),
        (LOG.partition("\n")[0] + "\n\n0,5,5,,\n1,5,5,,", ", line 3, column e2e_s: .* missing"),
        (IN_MS, ", line 2: each token takes 9.37 s.* set .workload.latency_unit=ms"),
        (LOG.replace("e2e_s", "total"), ": it has no column e2e_s.*workload.columns.e2e_s=NAME"),
    ],
)
def test_a_bad_latency_is_located(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"log\.csv{message}"):
        measure(written(tmp_path, content))


def test_a_closed_loop_is_repeated_as_one(tmp_path):
    """The "server" is the simulator, so its repeat must give the very same latencies."""
    served = simulate("workload.requests=24", "workload.concurrency=4").results.requests
    names = ["prompt_tokens", "output_tokens", "ttft_s", "e2e_s"]
    rows = [names, *zip(*(served[name].tolist() for name in names), strict=True)]
    path = written(tmp_path, "\n".join(",".join(map(str, row)) for row in rows))
    (run,) = measure(path, "workload.concurrency=4")
    assert np.array_equal(run.predict(run.profile())["e2e_s"], served["e2e_s"])
