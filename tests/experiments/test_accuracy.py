"""`calibrate` and `validate`."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest

from experiments.accuracy.measurements import Measurement
from experiments.accuracy.published import light_load_run
from experiments.accuracy.scores import absolute_errors
from experiments.accuracy.shared_constants import fit_shared, response_of
from experiments.accuracy.sources import read_measurements
from experiments.config.compose import compose_setup
from research import InputError
from simulator.cost.profile import Overheads, Profile
from tests.experiments.support import QUIET, command, read
from tests.simulator.support import preset


def test_a_benchmark_log_corrects_a_profile_to_a_slower_server(tmp_path):
    """The "server" is the simulator with known constants, so the fit has a right answer."""
    truth = Profile.load("h100")
    truth = replace(truth, overheads=replace(truth.overheads, kernel_scale=1.3, frontend_s=0.08))
    truth.save(tmp_path / "server.json")
    for name, rate in (("fit.csv", 4), ("other.csv", 7)):
        workload = ["workload.requests=200", f"workload.rate={rate}", f"seed={rate}"]
        command("run", tmp_path, *QUIET, "hardware.profile=server.json", *workload)
        (tmp_path / "out/requests.csv").rename(tmp_path / name)
    fit = ["calibrate.runs=[fit.csv]", "calibrate.fit=[kernel_scale,frontend_s]"]
    command("calibrate", tmp_path, "backend=simulator", *fit)
    fitted = Profile.load(str(tmp_path / "out/profile.json")).overheads
    assert (fitted.kernel_scale, fitted.frontend_s) == pytest.approx((1.3, 0.08), rel=0.02)

    both = "validate.runs=[fit.csv,other.csv]"
    process = command("validate", tmp_path, both, "hardware.profile=out/profile.json")
    seen, unseen = read(tmp_path / "out/validation.json")["runs"]
    assert (seen["used_in_fit"], unseen["used_in_fit"]) == (True, False)
    assert process.stdout.count("used to fit") == 1
    assert abs(unseen["e2e_s"]["mean"]["error"]) < 0.01


@pytest.mark.parametrize(
    "gpu, ttft_s, tpot_s, e2e_s",
    [("RTX4090", 65.457, 0.03245, 86.578), ("RTXPRO6000", 7.097, 0.03246, 28.201)],
)
def test_real_vllm_runs_from_operator_timings_alone(data, gpu, ttft_s, tpot_s, e2e_s):
    """No constant is fitted here. The bounds guard docs/accuracy.md's errors, and are no target."""
    examples = data / "measured/llmservingsim/bench/examples"
    (run,) = read_measurements(str(examples / gpu / "Llama-3.1-8B"))
    means = [values.mean() for values in run.measured.values()]
    assert means == pytest.approx([ttft_s, tpot_s, e2e_s], rel=2e-4)
    errors = absolute_errors([run], replace(run.profile(), overheads=Overheads()))
    assert errors["ttft_s"] < 0.06 and errors["tpot_s"] < 0.035 and errors["e2e_s"] < 0.035
    assert run.fingerprint in run.profile().fitted_runs
    errors = absolute_errors([run], run.profile())
    assert errors["ttft_s"] < 0.04 and errors["tpot_s"] < 0.02 and errors["e2e_s"] < 0.02


def test_one_client_on_an_h200(data):
    """Its TTFT is in the fit, and its TPOT is not."""
    run = light_load_run(data / "measured")
    predicted = run.predict(run.profile())
    assert predicted["tpot_s"].mean() == pytest.approx(4.76e-3, rel=0.07)
    assert predicted["ttft_s"].mean() == pytest.approx(20.8e-3, rel=0.05)
    # One client's request never waits for another.
    assert predicted["ttft_s"].max() - predicted["ttft_s"].min() < 2e-3


@pytest.fixture(scope="module")
def inferencex(data):
    return read_measurements(str(data / "measured/aiconfigurator/inferencex_runs.csv"))


def test_inferencex_runs_are_simulated_with_their_servers_flags(data, inferencex):
    with (data / "measured/aiconfigurator/inferencex_runs.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if not row["flag"]]
    for row, run in zip(rows, inferencex, strict=True):
        hardware = run.setup.settings.hardware
        assert f"{hardware.name}_sxm" == row["system"]
        assert hardware.tensor_parallel == int(row["tp"])
        assert hardware.expert_parallel == (row["expert_parallel"] == "1")
        weights = row["weights"].replace("bf16", "none")
        assert weights in {group.precision.name for group in run.setup.shape.groups}
        assert row["kv_dtype"] in ("auto", "", run.setup.shape.kv_type)
        assert len(run.workload.jobs) == int(row["requests"])
        shares = [job.prompt_tokens / int(row["isl"]) for job in run.workload.jobs]
        assert min(shares) > 0.79 and max(shares) < 1.01


def inferencex_table(folder, **changes):
    """Writes one run, and then a row of empty cells as a spreadsheet leaves it."""
    (folder / "models/llama").mkdir(parents=True)
    config = preset("model", "llama3_8b")["config"]
    (folder / "models/llama/config.json").write_text(json.dumps(config))
    columns = (
        "model system backend weights kv_dtype tp expert_parallel isl osl min_length_ratio "
        "concurrency requests token_budget max_num_seqs memory_utilization ttft_ms tpot_ms flag"
    )
    cells = "llama,h100_sxm,vllm,fp8,fp8,2,0,100,10,0.8,2,4,2048,,0.9,50,5,"
    row = dict(zip(columns.split(), cells.split(","), strict=True))
    with (folder / "runs.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, row)
        writer.writeheader()
        writer.writerows([row | changes, {}])
    return str(folder / "runs.csv")


def test_an_inferencex_table_may_have_empty_rows_and_padded_cells(tmp_path):
    (run,) = read_measurements(inferencex_table(tmp_path, flag=" ", expert_parallel=" 1"))
    assert run.setup.settings.hardware.expert_parallel
    assert run.measured["ttft_s"] == [0.05]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"token_budget": "8,192"}, "run 1: token_budget must be a whole number above 0"),
        ({"min_length_ratio": "inf"}, "run 1: min_length_ratio must be a number above 0"),
        ({"ttft_ms": "nan"}, "run 1: ttft_ms must be a number above 0"),
        ({"expert_parallel": "TRUE"}, "run 1: expert_parallel must be 0 or 1"),
        ({"flag": "queued"}, "every run in .* has a flag"),
    ],
)
def test_a_bad_cell_of_an_inferencex_table_is_located(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        read_measurements(inferencex_table(tmp_path, **changes))


@pytest.mark.parametrize(
    "row, message",
    [
        ("", "no runs"),
        ("vllm,1,Llama-3.1-70B,h100_sxm,8,8,1,1,50,5", "no run .* fits in .* memory"),
    ],
)
def test_a_table_with_nothing_to_compare_is_refused(tmp_path, row, message):
    columns = "backend backend_version model_path system isl osl batch_size tp_size"
    header = ",".join([*columns.split(), "silicon_ttft_ms", "silicon_tpot_ms"])
    (tmp_path / "runs.csv").write_text(f"{header}\n{row}")
    with pytest.raises(InputError, match=message):
        read_measurements(str(tmp_path / "runs.csv"))


def llmservingsim_run(root, **arguments):
    folder = root / "RTX4090/Llama-3.1-8B/vllm"
    folder.mkdir(parents=True)
    meta = {
        "model": "Llama-3.1-8B",
        "vllm_version": "0.19.0",
        "dataset_path": "prompts.jsonl",
        "engine_kwargs": {"tensor_parallel_size": 1} | arguments,
    }
    (folder / "meta.json").write_text(json.dumps(meta))
    times = {"queued_ts": 0, "first_token_ts": 1, "last_token_ts": 2}
    request = {"request_id": "bench-0", "input_toks": 2, "output_toks": 3} | times
    (folder / "requests.jsonl").write_text(json.dumps(request))
    return str(folder)


def test_an_llmservingsim_run_is_simulated_as_it_was_served_or_says_how_it_is_not(tmp_path):
    folder = llmservingsim_run(tmp_path, kv_cache_dtype="fp8", max_num_seqs=7, max_model_len=99)
    (run,) = read_measurements(folder)
    assert run.setup.shape.kv_type == "fp8"
    assert run.setup.settings.config["policy"]["max_batch_size"] == 7
    assert run.setup.settings.config["model"]["max_context_tokens"] == 99
    assert "sharing no prefix" in run.setup.notices[0]

    (tmp_path / "prompts.jsonl").write_text('{"input_tok_ids": [5, 6]}')
    (run,) = read_measurements(folder)
    assert run.workload.jobs[0].token_ids == (5, 6) and not run.setup.notices

    with pytest.raises(InputError, match="data-parallel"):
        read_measurements(llmservingsim_run(tmp_path / "other", data_parallel_size=2))


def test_the_shipped_profiles_still_describe_the_runs_that_they_were_fitted_to(inferencex):
    """This guards against a change in the simulator. The held-out errors are in the profiles."""
    of_vllm = [run for run in inferencex if run.group.startswith("vllm")]
    short = [run for run in of_vllm if len(run.workload.jobs) <= 160]
    errors = [absolute_errors([run], run.profile()) for run in short[::3]]
    assert np.mean([each["tpot_s"] for each in errors]) < 0.1
    assert np.mean([each["ttft_s"] for each in errors]) < 0.25
    assert all(run.fingerprint in run.profile().fitted_runs for run in of_vllm)


def test_the_shared_fit_recovers_known_constants():
    """The "server" is the simulator again, with one client and then with many."""
    profile = Profile.load("h100")
    truth = replace(profile.overheads, kernel_scale=1.05, full_load_scale=1.45)
    setup = compose_setup(["policy=vllm", "workload=fixed", "workload.requests=64"])
    names = ["kernel_scale", "full_load_scale"]
    responses = []
    for clients in (1, 32):
        run = Measurement("", setup, setup.workload(concurrency=clients), {})
        run = replace(run, measured=run.predict(replace(profile, overheads=truth)))
        responses.append(response_of(run, profile, names))
    fitted = fit_shared(profile.overheads, responses, names)
    assert (fitted.kernel_scale, fitted.full_load_scale) == pytest.approx((1.05, 1.45), rel=0.02)
