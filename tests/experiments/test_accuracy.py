"""`calibrate` and `validate`."""

from dataclasses import replace

import pytest

from experiments.accuracy.scores import mean_errors
from experiments.accuracy.sources import read_measurements
from simulator.cost.profile import Overheads, Profile
from tests.experiments.support import QUIET, command, read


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
    errors = mean_errors([run], replace(run.profile(), overheads=Overheads()))
    assert errors["ttft_s"] < 0.06 and errors["tpot_s"] < 0.035 and errors["e2e_s"] < 0.035
    assert run.fingerprint in run.profile().fitted_runs
