"""`python -m experiments.bench`: the speed of the engine and the simulator, beside their peers."""

from experiments import cli, folder, terminal
from experiments.backends.engine import require_engine
from experiments.benchmarks.settings import BenchSettings
from experiments.benchmarks.simulator import bench_simulator
from experiments.config import Setup
from research.settings import build


def bench(setup: Setup) -> None:
    settings, results = build(BenchSettings, setup.config["bench"], "bench"), {}
    if "simulator" in settings.suites:
        results["simulator"] = bench_simulator(setup, settings)
    if "engine" in settings.suites:
        require_engine()
        from experiments.benchmarks.engine import bench_engine

        results["engine"] = bench_engine(setup, settings)
    folder.write_json(setup.invocation.folder / "bench.json", results | {"config": setup.config})
    terminal.say(f"Results are in {setup.invocation.folder}")


if __name__ == "__main__":
    cli.main(bench, "bench")
