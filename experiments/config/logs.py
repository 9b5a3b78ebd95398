"""Which measured runs bring their own settings, and which are logs that need the user's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

# The `workload.*` keys that say how a log is read and was sent. The others would reshape it.
LOG_KEYS = (
    "columns",
    "where",
    "start_s",
    "end_s",
    "encoding",
    "decimal",
    "time_unit",
    "latency_unit",
    "day_first",
    "hash_block_tokens",
    "concurrency",
)
# What a folder of ours has, even if its run failed, and what one of LLMServingSim's has.
RUN_MARKS = ("summary.json", ".hydra", "multirun.yaml", "meta.json", "vllm/meta.json")
# A column of AIConfigurator's table of runs, and one of InferenceX's.
PUBLISHED_COLUMNS = (b"silicon_tpot_ms", b"min_length_ratio")
MAX_HEADER_BYTES = 4096


def measured_runs(config: Mapping[str, Any]) -> list[str]:
    """Returns `validate.runs` or `calibrate.runs`, which is empty under any other command."""
    section = config.get("validate") or config.get("calibrate")
    if not isinstance(section, Mapping):
        return []
    runs = section.get("runs") or []
    if isinstance(runs, str | int | float):  # a folder named by a number reaches us as one
        return [str(runs)]
    return [str(run) for run in runs]


def is_log(path: Path) -> bool:
    """Whether it holds request timings, and is neither a run's folder nor a list of runs."""
    if path.is_dir():
        return not any((path / name).exists() for name in RUN_MARKS)
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.readline(MAX_HEADER_BYTES)
    return not any(column in header for column in PUBLISHED_COLUMNS)
