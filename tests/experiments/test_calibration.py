"""Correcting a profile to measured runs.

The "server" is the simulator with known settings, and its latencies get noise. So each fit has a
right answer, and each wrong setting is known to be wrong.
"""

import csv
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from experiments import simulate
from experiments.accuracy.correction.procedure import attempt_correction, changed
from experiments.accuracy.correction.record import corrected_profile
from experiments.accuracy.correction.verdict import doubts
from experiments.accuracy.measurements import Measurement, latencies
from experiments.accuracy.sources import read_measurements
from experiments.calibrate import calibrate
from experiments.config.compose import compose_setup
from experiments.planning.advice import _profile_error
from research import InputError
from simulator.cost.profile import Profile

FIT = ["kernel_scale", "step_s", "frontend_s"]
H100 = Profile.load("h100")
ENGINE_PROFILE = Path(__file__).parents[1] / "released/stored/engine_profile.json"
SHORT = "policy=vllm workload=fixed workload.output_tokens=16 workload.length_spread=0.8"
DATASHEET = (
    "hardware=datasheet hardware.memory_gb=48 hardware.memory_gb_per_s=700 hardware.tflops=150"
)


@cache
def setup_of(overrides):
    return compose_setup(f"{SHORT} {overrides}".split())


def measure(server="", *, seed=0, requests=60, prompt_tokens=2000, clients=4, **constants):
    setup = setup_of(server).with_seed(seed)
    workload = setup.workload(requests=requests, prompt_tokens=prompt_tokens, concurrency=clients)
    run = Measurement(f"run{seed}", setup, workload, {})
    profile = run.profile()
    exact = run.predict(replace(profile, overheads=replace(profile.overheads, **constants)))
    noise = np.random.default_rng(seed).lognormal(0, [[0.05], [0.02]], (2, requests))
    return scaled(replace(run, measured=exact), *noise)


def scaled(run, ttft=1.0, tpot=1.0):
    ttft_s = run.measured["ttft_s"] * ttft
    e2e_s = ttft_s + (run.measured["e2e_s"] - run.measured["ttft_s"]) * tpot
    output_tokens = np.array([job.output_tokens for job in run.workload.jobs])
    return replace(run, measured=latencies(ttft_s, e2e_s, output_tokens))


def rows_of(run, rows):
    workload = replace(run.workload, jobs=run.workload.jobs[rows])
    return replace(run, workload=workload, measured={k: v[rows] for k, v in run.measured.items()})


def write_log(path, run):
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["prompt_tokens", "output_tokens", "ttft_s", "e2e_s"])
        for job, *times in zip(
            run.workload.jobs, run.measured["ttft_s"], run.measured["e2e_s"], strict=True
        ):
            writer.writerow([job.prompt_tokens, job.output_tokens, *times])
    return path


def correct(runs, **options):
    return corrected_profile(attempt_correction(runs, FIT, **options))


def run_calibrate(folder, log, overrides):
    given = ["backend=simulator", "policy=vllm", f"calibrate.runs={log}", *overrides.split()]
    calibrate(compose_setup(given, folder, "calibrate"))
    return Profile.load(str(folder / "profile.json"))


@pytest.mark.parametrize(
    "truth",
    [{"kernel_scale": 1.25}, {"step_s": 2e-3}, {"kernel_scale": 0.85, "frontend_s": 0.08}],
)
def test_the_constants_that_changed_are_recovered_and_no_other_moves(truth):
    # One run's errors turn on every constant, so this one is fixed. The next test has the shipped.
    fixed = {"graph_launch_s": 1.27e-4}
    start = replace(H100, overheads=replace(H100.overheads, **fixed))
    attempt = attempt_correction([measure(**fixed, **truth)], FIT, start)
    fitted = corrected_profile(attempt).overheads
    moved = {name: getattr(fitted, name) for name in changed(start.overheads, fitted)}
    assert moved == pytest.approx(truth, rel=0.1)
    # A closed loop is chaotic, so constants that are nearly right leave a few percent.
    assert max(error.of_mean for error in attempt.error_after.values()) < 0.03
    assert max(error.of_mean for error in attempt.error_before.values()) > 0.1


def test_each_of_several_runs_corrects_the_shipped_profile_and_most_leave_little_error():
    truth = {"kernel_scale": 0.85, "frontend_s": 0.08}
    errors = []
    for seed in range(7):
        attempt = attempt_correction([measure(seed=seed, **truth)], FIT)
        fitted = corrected_profile(attempt).overheads
        moved = {name: getattr(fitted, name) for name in changed(H100.overheads, fitted)}
        assert moved == pytest.approx(truth, rel=0.1)
        errors.append(max(error.of_mean for error in attempt.error_after.values()))
    assert np.median(errors) < 0.03


def test_noise_and_a_cold_start_are_no_reason_to_change_a_profile():
    cold = np.ones(90)
    cold[:4] = 100
    profile = correct([scaled(measure(requests=90), ttft=cold)])
    assert profile.overheads == H100.overheads and profile.name == "h100, checked"
    assert profile.fitted_runs == H100.fitted_runs


def test_what_is_left_out_does_not_reach_the_fit_and_can_overrule_it():
    slow = measure(kernel_scale=1.15)
    recovers = np.where(np.arange(60) < 40, 1, 1 / 1.15)
    steady = attempt_correction([slow], FIT)
    attempt = attempt_correction([scaled(slow, recovers, recovers)], FIT)
    assert attempt.fitted == steady.fitted != H100.overheads
    assert corrected_profile(attempt).overheads == H100.overheads
    assert attempt.error_after == attempt.error_before


def test_of_three_runs_one_is_left_out_whole_and_stays_unseen():
    runs = [measure(seed=n, clients=n, requests=24, kernel_scale=1.1) for n in (1, 3, 9)]
    profile = correct(runs)
    assert profile.correction.left_out == ["run3"]
    assert [run.was_fitted_by(profile) for run in runs] == [True, False, True]


def test_a_part_of_a_fitted_run_is_known_and_a_second_fit_to_it_is_no_test():
    run = measure(kernel_scale=1.1)
    profile = correct([run])
    assert rows_of(run, slice(30, 10, -1)).was_fitted_by(profile)
    assert not rows_of(run, slice(40, 60)).was_fitted_by(profile)
    assert not measure(seed=1, kernel_scale=1.1).was_fitted_by(profile)
    again = attempt_correction([run], FIT, profile)
    assert "already fitted" in next(doubts(again))
    assert corrected_profile(again).correction.left_out_was_seen


def test_logs_without_ttft_are_told_apart():
    runs = [measure(seed=seed) for seed in (1, 2)]
    unknown = dict.fromkeys(("ttft_s", "tpot_s"), np.full(60, np.nan))
    runs = [replace(run, measured=run.measured | unknown) for run in runs]
    assert list(attempt_correction(runs, FIT).error_after) == ["e2e_s"]


@pytest.mark.parametrize(
    "server, stated, message",
    [
        ("model=qwen3_32b", "", r"decode step would take(.|\n)*The model"),
        ("hardware.tensor_parallel=2", "", "uncorrected with hardware.tensor_parallel=2"),
        ("hardware.tensor_parallel=4", "hardware.tensor_parallel=8", "=4 .*needs no correction"),
        ("policy.max_batch_size=1", "", "A queue that the simulation lacks"),
    ],
)
def test_a_wrong_server_is_refused_with_its_likely_cause(server, stated, message):
    run = measure(server, requests=30, prompt_tokens=100, clients=8)
    run = replace(run, setup=setup_of(stated))
    with pytest.raises(InputError, match=message):
        correct([run])


def three_loads(server, **constants):
    runs = [
        measure(server, seed=n, clients=n, requests=36, prompt_tokens=100, **constants)
        for n in (1, 2, 12)
    ]
    return [replace(run, setup=setup_of("")) for run in runs]


def test_a_fitted_run_that_no_constants_explain_is_refused_though_the_one_left_out_fits():
    attempt = attempt_correction(three_loads("policy.max_batch_size=4"), FIT)
    assert max(error.of_mean for error in attempt.error_after.values()) < 0.2
    with pytest.raises(InputError, match=r"E2E is off by \d+% on run12(.|\n)*max_batch_size"):
        corrected_profile(attempt)


def test_a_run_that_is_further_off_than_the_one_left_out_is_named_and_recorded():
    light, middling, heavy = three_loads("")
    attempt = attempt_correction([light, middling, scaled(heavy, tpot=1.15)], ["frontend_s"])
    recorded = corrected_profile(attempt).correction.error_after
    assert recorded["mean_tpot_s"] < 0.02
    assert recorded["worst_tpot_s"] == pytest.approx(1 - 1 / 1.15, abs=0.01)
    assert "TPOT is off by 13% on run12" in next(doubts(attempt))
    assert not list(doubts(attempt_correction([light, middling, heavy], FIT)))


def test_a_front_end_that_is_set_by_hand_is_known_to_be_missing_from_the_profile():
    attempt = attempt_correction([measure("frontend.request_s=0.2")], FIT)
    assert corrected_profile(attempt).overheads.frontend_s == H100.overheads.frontend_s
    assert "frontend.* stood in" in next(doubts(attempt))


def failing(run):
    return scaled(run, np.where(np.arange(60) % 5, 1, np.nan))


def undeclared(run):
    jobs = [job.replace(arrival_ns=0) for job in run.workload.jobs]
    return replace(run, workload=replace(run.workload, jobs=jobs, concurrency=None))


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda run: [scaled(run, 1e3, 1e3)], "latency_unit=ms"),
        (lambda run: [scaled(run, 1e-3, 1e-3)], "times as short"),
        (lambda run: [scaled(run, ttft=0.2)], r"mean TTFT is off(.|\n)*prefix cache.*\n.*budget"),
        (lambda run: [undeclared(run)], "workload.concurrency; about 4 would"),
        (lambda run: [rows_of(run, slice(11))], "too few requests .* 11 finished"),
        (lambda run: [failing(run)], "12 of the 60 requests of run0 did not finish"),
        (lambda run: [run, rows_of(run, slice(20))], "give each run once"),
        (lambda run: [run, measure("hardware=a100")], "a profile is of one device"),
        (lambda run: [replace(run, setup=setup_of("kv.blocks=99"))], "not in the simulator"),
    ],
)
def test_measurements_that_would_mislead_are_refused(spoil, message):
    with pytest.raises(InputError, match=message):
        correct(spoil(measure()))


def test_a_server_that_is_truly_slow_needs_a_wider_limit_and_none_may_outrun_its_gpu():
    slow = measure(requests=30, kernel_scale=1.7)
    with pytest.raises(InputError, match=r"calibrate\.max_factor"):
        correct([slow])
    assert correct([slow], max_factor=2).overheads.kernel_scale == pytest.approx(1.7, 0.03)
    with pytest.raises(InputError, match=r"where hardware\.memory_gb_per_s is 3,350"):
        correct([measure(requests=30, kernel_scale=0.6)], max_factor=2)


def test_a_profile_of_the_engine_is_corrected_to_a_much_faster_cpu_server():
    server = f"model=smollm2_135m hardware=local hardware.profile={ENGINE_PROFILE}"
    run = measure(server, requests=30, prompt_tokens=100, kernel_scale=0.4)
    assert correct([run]).overheads.kernel_scale == pytest.approx(0.4, rel=0.05)


def test_an_unlisted_gpu_gets_a_profile_that_runs_and_says_how_it_was_tested(tmp_path, capsys):
    log = write_log(tmp_path / "log.csv", measure(DATASHEET, kernel_scale=1.6))
    with pytest.raises(InputError, match="no profile is written"):
        run_calibrate(tmp_path, log, DATASHEET)
    assert not (tmp_path / "profile.json").exists()

    profile = run_calibrate(tmp_path, log, f"{DATASHEET} workload.concurrency=4")
    assert profile.overheads.kernel_scale == pytest.approx(1.6, rel=0.03)
    record = profile.correction
    assert record.left_out == [f"the last 20 of the 60 finished requests of {log}"]
    assert record.error_before["mean_e2e_s"] == pytest.approx(1 - 1 / 1.6, abs=0.02)
    after = record.error_after["mean_e2e_s"]
    assert after == profile.held_out_error["mean_e2e_s on what was left out"] < 0.02
    assert record.left_out[0] in capsys.readouterr().out
    left_out, worst = _profile_error(profile, setup_of("").shape).split("up to")
    assert f"E2E {after:.1%}" in left_out
    assert f"E2E {record.error_after['worst_e2e_s']:.1%}" in worst

    keys = dict(each.removeprefix("hardware.").split("=") for each in DATASHEET.split()[1:])
    hardware = {"preset": "datasheet", "profile": str(tmp_path / "profile.json")}
    hardware |= {key: float(value) for key, value in keys.items()}
    about = simulate("vllm", hardware=hardware, workload={"requests": 5}).summary["run"]
    assert about["profile"]["calibrated"]


def test_a_real_vllm_run_is_accepted_and_improves(data):
    examples = data / "measured/llmservingsim/bench/examples"
    (run,) = read_measurements(str(examples / "RTXPRO6000/Llama-3.1-8B"))
    shipped = run.profile()
    unseen = replace(shipped, overheads=replace(shipped.overheads, kernel_scale=1), fitted_runs=[])
    record = correct([run], start=unseen).correction
    assert len(record.changed_from) == 1  # a second could only cancel the first
    assert record.error_after["mean_e2e_s"] < 0.01 < 0.02 < record.error_before["mean_e2e_s"]
