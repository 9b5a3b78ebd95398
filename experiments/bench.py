"""`python -m experiments.bench`: the speed of the engine and the simulator, beside their peers."""

from experiments import cli, folder
from experiments.backends.engine import require_engine
from experiments.benchmarks.simulator import bench_simulator
from experiments.config import Setup
from experiments.reports import terminal


def bench(setup: Setup) -> None:
    options = setup.settings.bench
    assert options, "conf/bench.yaml has the section"
    results = {}
    if "simulator" in options.suites:
        results["simulator"] = bench_simulator(setup, options)
    if "engine" in options.suites:
        require_engine()
        if options.vllm_url is None:
            from experiments.benchmarks.engine import bench_engine

            results["engine"] = bench_engine(setup, options)
        else:  # the other peers would not fit on a GPU that vLLM is on
            from experiments.benchmarks.vllm import bench_vllm

            results["vllm"] = bench_vllm(setup, options, options.vllm_url)
    if "host" in options.suites:
        require_engine()
        from experiments.benchmarks.host import bench_host

        results["host"] = bench_host(setup, options)
    out = setup.invocation.folder
    folder.write_json(out / "bench.json", results | {"config": setup.settings.config})
    terminal.say(f"Results are in {out}")


if __name__ == "__main__":
    cli.main(bench, "bench")
