"""Measured runs of several kinds, each with the settings under which the simulator should repeat it."""

import csv
import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from experiments.backends.simulator import SimulatorBackend
from experiments.config import Invocation, Setup, compose_setup, trace_section
from experiments.folder import RunFolder
from research.clock import to_ns
from research.errors import InputError
from research.results.tables import Table
from research.workloads.client import Workload
from research.workloads.job import Job
from simulator.cost.hardware import DoesNotFit
from simulator.cost.profile import Profile

METRICS = ("ttft_s", "tpot_s", "e2e_s")
GPUS = {
    "RTX4090": "rtx4090",
    "RTXPRO6000": "rtx_pro_6000",
    "h100_sxm": "h100",
    "h200_sxm": "h200",
    "a100_sxm": "a100",
}
MODELS = {"Llama-3.1-8B": "llama3_8b", "Llama-3.1-70B": "llama3_70b", "Qwen3-32B": "qwen3_32b"}


@dataclass(frozen=True)
class Measurement:
    name: str
    setup: Setup
    workload: Workload
    measured: Table  # each metric for each request, NaN where it did not finish; or one mean, if that is all there is
    group: str = ""  # of runs that give only means, and are scored together
    from_queue: bool = False  # timed from inside the server, so without its front end

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(
            np.round(self.measured["ttft_s"], 6).astype("<f8").tobytes()
            + self.name.encode() * bool(self.group)
        ).hexdigest()[:12]

    def profile(self) -> Profile:
        if (profile := SimulatorBackend(self.setup).profile) is None:
            raise InputError("hardware=constant has no profile to compare or fit")
        return profile

    def predict(self, profile: Profile) -> Table:
        if self.from_queue:
            profile = replace(
                profile, overheads=replace(profile.overheads, frontend_s=0, frontend_token_s=0)
            )
        return finished_only(SimulatorBackend(self.setup, profile).simulate(self.workload).requests)


def finished_only(requests: Table) -> Table:
    return {
        name: np.where(requests["status"] == "finished", requests[name], np.nan) for name in METRICS
    }


def read_measurements(paths: list[str] | str, setup: Setup | None = None) -> list[Measurement]:
    """A run brings its own settings, but for any hardware keys given to `setup`. A bare CSV has those of `setup`."""
    found: list[Measurement] = []
    hardware = [
        text
        for text in (setup.invocation.overrides if setup else [])
        if text.lstrip("+").startswith("hardware")
    ]
    for path in map(Path, [paths] if isinstance(paths, str) else map(str, paths)):
        try:
            if (path / "summary.json").is_file():
                found.append(from_run_folder(RunFolder(path), hardware))
            elif vllm := next(
                (folder for folder in (path, path / "vllm") if (folder / "meta.json").is_file()),
                None,
            ):
                found.append(_from_vllm_run(vllm.resolve(), hardware))
            else:
                with path.open(encoding="utf-8-sig", newline="") as file:
                    rows = list(csv.DictReader(file))
                found += (
                    _from_means(rows, hardware)
                    if rows and "silicon_tpot_ms" in rows[0]
                    else [_from_timings(path, rows, setup)]
                )
        except InputError:
            raise
        except (OSError, KeyError, ValueError, TypeError) as error:
            cause = (
                f"it has no {error}"
                if isinstance(error, KeyError)
                else getattr(error, "strerror", None) or error
            )
            raise InputError(f"{path} is not a measured run: {cause}") from error
    return found


def stored_setup(run: RunFolder) -> Setup:
    labels = run.summary["run"]["labels"]
    return Setup(
        run.summary["config"],
        Invocation(run.path, choices={key: labels[key] for key in ("policy", "workload")}),
    )


def from_run_folder(run: RunFolder, hardware: list[str]) -> Measurement:
    stored, about = stored_setup(run), run.summary["run"]
    if not run.summary["requests"]["finished"]:
        raise InputError(f"no request finished in {run.path}, so it has no latencies to compare")
    if stored.on_engine and not hardware and not stored.config["hardware"].get("profile"):
        raise InputError(
            f"to predict {run.path}, give hardware.profile=FILE from `python -m experiments.calibrate`"
        )
    given = compose_setup(hardware)
    machine = given.config["hardware"]
    if not given.invocation.sets("hardware"):
        kept = {"name": "local", "profile": stored.config["hardware"].get("profile")}
        changes = {
            key: value for key, value in machine.items() if given.invocation.sets(f"hardware.{key}")
        }
        machine = (kept if stored.on_engine else stored.config["hardware"]) | changes
    pools = (
        {"blocks": about["kv_blocks"], "swap_blocks": about["swap_blocks"]}
        if about["kv_blocks"]
        else {}
    )
    config = stored.config | {
        "backend": {"name": "simulator"},
        "hardware": machine,
        "kv": stored.config["kv"] | pools,
    }
    workload, requests = stored.workload(), run.requests()
    if [job.id for job in workload.jobs] != requests["id"].tolist():
        raise InputError(f"the workload of {run.path} has changed since it ran")
    for row, job in enumerate(workload.jobs):
        if requests["status"][row] == "finished":  # a text prompt may have met an EOS
            workload.jobs[row] = job.replace(output_tokens=int(requests["output_tokens"][row]))
    return Measurement(
        str(run.path), Setup(config, stored.invocation), workload, finished_only(requests)
    )


def _from_vllm_run(folder: Path, hardware: list[str]) -> Measurement:
    """LLMServingSim's layout: examples/GPU/MODEL/vllm, with the workload's token ids further up."""
    meta = json.loads((folder / "meta.json").read_text(encoding="utf-8"))
    engine, blocks = meta["engine_kwargs"], meta.get("kv_cache", {}).get("num_gpu_blocks")
    settings = _vllm_settings(
        folder.parents[1].name, meta["model"], engine["tensor_parallel_size"], hardware
    )
    settings += [
        f"policy.max_batch_size={engine['max_num_seqs']}",
        f"policy.token_budget={engine['max_num_batched_tokens']}",
    ]
    settings += [f"kv.blocks={blocks - 1}"] if blocks else []  # vLLM reserves one

    def lines(path: Path) -> list[dict[str, Any]]:
        return [
            json.loads(line)
            for line in path.read_text(encoding="utf-8").splitlines()
            if line.strip()
        ]

    rows = sorted(
        lines(folder / "requests.jsonl"), key=lambda row: int(row["request_id"].rpartition("-")[2])
    )
    dataset = next(
        (path for root in folder.parents if (path := root / meta["dataset_path"]).is_file()), None
    )
    prompts = (
        [tuple(row["input_tok_ids"]) for row in lines(dataset)] if dataset else [None] * len(rows)
    )
    queued, first, last, output = (
        np.array([row[key] for row in rows])
        for key in ("queued_ts", "first_token_ts", "last_token_ts", "output_toks")
    )
    jobs = [
        Job(
            row["request_id"],
            row["input_toks"],
            row["output_toks"],
            to_ns(row["queued_ts"] - queued.min()),
            token_ids=ids,
        )
        for row, ids in zip(rows, prompts, strict=False)
    ]
    name = f"vLLM {meta['vllm_version']}, {folder.parents[1].name}, {folder.parent.name}"
    return Measurement(
        name,
        compose_setup(settings),
        Workload(jobs),
        _latencies(first - queued, last - queued, output),
        from_queue=True,
    )


def _from_means(rows: list[dict[str, str]], hardware: list[str]) -> Iterator[Measurement]:
    """AIConfigurator's closed-loop runs. The server's flags are unknown: these are vLLM's defaults of the time."""
    setups: dict[str, Setup] = {}
    for row in rows:
        clients, prompt, output, ways = (
            int(row[key]) for key in ("batch_size", "isl", "osl", "tp_size")
        )
        model = row["model_path"].rpartition("/")[2]
        group = f"{row['backend']} {row['backend_version']}, {model}, {ways} x {row['system']}"
        if group not in setups:
            settings = _vllm_settings(row["system"], row["model_path"], ways, hardware)
            setups[group] = compose_setup(
                [
                    *settings,
                    "policy.plan_ahead=false",
                    "workload=fixed",
                    "workload.length_spread=0.1",
                ]
            )
        setup = setups[group]
        with suppress(DoesNotFit):  # a row whose weights or clients do not fit is not scored
            if clients * (prompt + output) <= SimulatorBackend(setup).limits.kv_tokens:
                workload = setup.workload(
                    prompt_tokens=prompt,
                    output_tokens=output,
                    concurrency=clients,
                    requests=10 * clients,
                )
                ttft, tpot = (
                    np.array([float(row[f"silicon_{name}_ms"]) / 1e3]) for name in ("ttft", "tpot")
                )
                measured = {"ttft_s": ttft, "tpot_s": tpot, "e2e_s": ttft + tpot * (output - 1)}
                yield Measurement(
                    f"{clients} clients, {prompt} in, {output} out",
                    setup,
                    workload,
                    measured,
                    group,
                )


def _from_timings(path: Path, rows: list[dict[str, str]], setup: Setup | None) -> Measurement:
    """Any benchmark's log: a native workload file that also has `ttft_s` and `e2e_s`."""
    if setup is None or setup.on_engine:
        raise InputError(
            f"{path} does not say what served it: give backend=simulator and its model=, hardware= and policy="
        )
    times = []
    for line, row in enumerate(rows, 2):
        try:
            times.append([float(row[name] or "nan") for name in ("ttft_s", "e2e_s")])
        except ValueError as error:
            raise InputError(f"{path}, line {line}, column ttft_s or e2e_s: {error}") from error
    setup = Setup(setup.config | {"workload": trace_section(path)}, setup.invocation)
    workload = setup.workload()
    ttft, e2e = np.array(times)[[float(row["output_tokens"]) > 0 for row in rows]].T
    return Measurement(
        str(path),
        setup,
        workload,
        _latencies(ttft, e2e, np.array([job.output_tokens for job in workload.jobs])),
    )


def _latencies(ttft_s: Any, e2e_s: Any, output_tokens: Any) -> Table:
    return {
        "ttft_s": ttft_s,
        "tpot_s": (e2e_s - ttft_s) / np.where(output_tokens > 1, output_tokens - 1, np.nan),
        "e2e_s": e2e_s,
    }


def _vllm_settings(gpu: str, model: str, ways: int, hardware: list[str]) -> list[str]:
    preset = next((preset for name, preset in MODELS.items() if name in model), None)
    if gpu not in GPUS and not any(text.startswith("hardware=") for text in hardware):
        raise InputError(f"there is no preset for a GPU called {gpu}; give hardware=")
    chosen = [
        f"model={preset}" if preset else f"model.path='{model}'",
        f"hardware={GPUS.get(gpu, 'h100')}",
    ]
    return ["policy=vllm", *chosen, f"hardware.tensor_parallel={ways}", *hardware]
