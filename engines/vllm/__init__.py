"""Runs a policy inside vLLM: `vllm serve MODEL --scheduler-cls engines.vllm.Scheduler`.

Nothing else in Headway imports this package, or vLLM. Start at `scheduler.py`.
"""

from engines.vllm.scheduler import Scheduler

__all__ = ["Scheduler"]
