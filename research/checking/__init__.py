"""Checks a policy against the scheduler's invariants, on a fake model with real paging."""

from research.checking.search import check_policy

__all__ = ["check_policy"]
