"""`python -m experiments.bench`: the speed of the engine and the simulator, beside their peers."""

from functools import partial
from typing import Any

from experiments import cli, folder
from experiments.backends.engine import require_engine
from experiments.benchmarks.simulator import bench_simulator
from experiments.config import Setup
from experiments.reports import terminal
from research.errors import InputError


def bench(setup: Setup) -> None:
    options = setup.settings.bench
    assert options, "conf/bench.yaml has the section"
    if not options.suites:
        raise InputError("bench.suites is empty")
    out = setup.invocation.folder
    results = {}

    def save(suite: str, entry: dict[str, Any]) -> None:
        """At once, so that a later failure loses nothing."""
        results[suite] = entry
        folder.write_json(out / "bench.json", results | {"config": setup.settings.config})

    if "simulator" in options.suites:
        for key, entry in bench_simulator(setup, options).items():
            save(key, entry)
    if "engine" in options.suites:
        require_engine()
        if options.vllm_url is None:
            from experiments.benchmarks.engine import bench_engine

            save("engine", bench_engine(setup, options))
        else:  # the other peers would not fit on a GPU that vLLM is on
            from experiments.benchmarks.vllm import bench_vllm

            bench_vllm(setup, options, options.vllm_url, partial(save, "vllm"))
    if "host" in options.suites:
        require_engine()
        from experiments.benchmarks.host import bench_host

        save("host", bench_host(setup, options))
    terminal.say(f"Results are in {out}")


if __name__ == "__main__":
    cli.main(bench, "bench")
