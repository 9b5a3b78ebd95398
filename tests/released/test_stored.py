"""The runs, the sweep and the profiles that the release wrote still open, and say the same."""

import shutil

import pytest

from tests.released.support import NO_VIEWS, STORED, call, expected, read_csv, read_json

PROFILES = {
    "h100_profile.json": ["hardware=h100", "model=llama3_8b"],
    "engine_profile.json": ["hardware=local", "model=smollm2_135m", "workload.length_scale=0.1"],
}
LATENCIES = ["ttft_s", "tpot_s", "e2e_s"]


def copy_of(name, folder):
    return shutil.copytree(STORED / name, folder / name)


def validate(run, folder, *overrides):
    call("validate", folder, f"validate.runs='{run}'", *overrides, *NO_VIEWS, "hydra.run.dir=out")
    (entry,) = read_json(folder / "out" / "validation.json")["runs"]
    return entry


def latencies_under(profile, folder):
    """Simulates a few requests with a stored profile, and returns each one's TTFT and E2E."""
    overrides = [
        *PROFILES[profile],
        f"hardware.profile='{STORED / profile}'",
        "workload.requests=8",
        "kv.prefix_cache=false",
    ]
    call("run", folder, *overrides, *NO_VIEWS, "hydra.run.dir=.")
    requests = read_csv(folder / "requests.csv")
    return {name: [float(request[name]) for request in requests] for name in ("ttft_s", "e2e_s")}


@pytest.mark.parametrize(
    ("name", "mean_ttft"), [("simulated", "244 ms"), ("engine", "75.3 ms"), ("sweep/1", "27.7 ms")]
)
def test_a_run_gets_its_report(name, mean_ttft, tmp_path):
    run = copy_of(name, tmp_path)
    assert mean_ttft in call("report", tmp_path, run)
    page = (run / "report.html").read_text(encoding="utf-8")
    assert mean_ttft in page
    assert "<img" in page


def test_a_sweep_gets_its_report_and_the_same_results(tmp_path):
    sweep = copy_of("sweep", tmp_path)
    (sweep / "results.csv").unlink()
    call("report", tmp_path, sweep, "sweep.baseline=fcfs", "sweep.warmup_s=0")
    assert "<img" in (sweep / "report.html").read_text(encoding="utf-8")
    released = read_csv(STORED / "sweep" / "results.csv")
    for before, now in zip(released, read_csv(sweep / "results.csv"), strict=True):
        assert {column: now[column] for column in before} == before


def test_a_simulated_run_is_predicted_exactly(tmp_path):
    profile = f"hardware.profile='{STORED / 'h100_profile.json'}'"
    entry = validate(STORED / "simulated", tmp_path, profile)
    for name in LATENCIES:
        assert entry[name]["per_request"]["error"] == pytest.approx(0, abs=1e-6)


@pytest.mark.downloads
def test_an_engine_run_is_validated(tmp_path):
    profile = f"hardware.profile='{STORED / 'engine_profile.json'}'"
    entry = validate(STORED / "engine", tmp_path, profile)
    summary = read_json(STORED / "engine" / "summary.json")
    for name in LATENCIES:
        assert entry[name]["mean"]["measured"] == pytest.approx(summary[name]["mean"])
        assert entry[name]["mean"]["predicted"] > 0


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_gives_the_same_times(profile, tmp_path):
    current = latencies_under(profile, tmp_path)
    for name, released in expected("profiles")[profile].items():
        assert current[name] == pytest.approx(released, rel=1e-6)
