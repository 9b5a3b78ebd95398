"""Finds the fewest GPUs of one type: screens candidates on a sample, and sizes the best on the whole workload."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any

from experiments.planning.trials import Layout, Trial, Trials
from research.settings import Count, Duration

Counts = Annotated[
    list[int],
    "a list of whole numbers, each 1 or more",
    lambda values: len(values) > 0 and all(type(value) is int and value >= 1 for value in values),
]


@dataclass(frozen=True, kw_only=True)
class PlanSettings:
    prices: dict[str, Any]
    tensor_parallel: Counts
    token_budgets: Counts
    max_batch_sizes: Counts
    disaggregated: bool
    max_gpus: Count
    sample_requests: Count
    window_s: Duration


class Search:
    def __init__(self, settings: PlanSettings, sample: Trials, whole: Trials) -> None:
        self._settings, self._sample, self._whole = settings, sample, whole

    def cheapest(self, gpu: str) -> list[Trial]:
        """Every set-up that was confirmed. One that cannot be the cheapest is not."""
        screened: list[Layout] = []
        for prefill in range(1 + self._settings.disaggregated):
            for ways in sorted(self._settings.tensor_parallel):
                fewest = min((layout.gpus for layout in screened), default=self._settings.max_gpus)
                most = min(
                    fewest + fewest // 4 + prefill, self._settings.max_gpus
                )  # the sample may mislead a little
                screened += filter(None, [self._screen(gpu, ways, prefill, most)])
        confirmed: list[Trial] = []
        for layout in sorted(
            screened, key=lambda each: (each.gpus, -self._sample.of(each).summary["slo_attainment"])
        ):
            if all(layout.gpus < trial.layout.gpus for trial in confirmed):
                sized = _size(layout, self._whole.passes, self._settings.max_gpus)
                confirmed += (
                    [self._whole.of(self._retune(sized, self._passes_both))] if sized else []
                )
        return confirmed

    def one_fewer(self, layout: Layout) -> list[Trial]:
        """With a replica less in each pool that has one to spare, or else with half the GPUs in a replica."""
        smaller = [layout.resized(-1, pool) for pool in layout.pools if getattr(layout, pool) > 1]
        if (
            not smaller
            and layout.tensor_parallel > 1
            and layout.tensor_parallel // 2 in self._settings.tensor_parallel
        ):
            smaller = [replace(layout, tensor_parallel=layout.tensor_parallel // 2)]
        return list(map(self._whole.of, smaller))

    def _screen(self, gpu: str, ways: int, prefill: int, most_gpus: int) -> Layout | None:
        start, sample = next(self._variants(Layout(gpu, ways, 1, prefill, 0, 0))), self._sample
        if start.gpus > most_gpus or not sample.of(start).summary:
            return None
        largest = self._variants(start.resized(_room(start, most_gpus)))
        sized = _size(start, sample.passes, most_gpus) or next(filter(sample.passes, largest), None)
        return sized and self._retune(sized, sample.passes)

    def _retune(self, layout: Layout, passes: Callable[[Layout], bool]) -> Layout:
        """Given a layout that was sized under one budget and cap, asks whether another needs fewer replicas."""
        smaller = _shrink(layout, lambda each: any(map(passes, self._variants(each))))
        return layout if smaller == layout else next(filter(passes, self._variants(smaller)))

    def _variants(self, layout: Layout) -> Iterator[Layout]:
        """Under each budget and cap, the likeliest first."""
        budgets, caps = (
            sorted(self._settings.token_budgets),
            sorted(self._settings.max_batch_sizes, reverse=True),
        )
        budgets.insert(0, budgets.pop(len(budgets) // 2))
        for budget in (
            [max(budgets)] if layout.prefill_replicas else budgets
        ):  # no decode waits for a prefill pool
            yield from (replace(layout, token_budget=budget, max_batch_size=cap) for cap in caps)

    def _passes_both(self, layout: Layout) -> bool:
        return self._sample.passes(layout) and self._whole.passes(layout)


def _size(layout: Layout, passes: Callable[[Layout], bool], most_gpus: int) -> Layout | None:
    """A layout that passes, and would not with a replica less in either pool."""
    room = _room(layout, most_gpus)
    extra = _first(lambda extra: passes(layout.resized(extra)), room + 1)
    return _shrink(layout.resized(extra), passes) if extra <= room else None


def _shrink(layout: Layout, passes: Callable[[Layout], bool]) -> Layout:
    def without_spares(layout: Layout, pool: str) -> Layout:
        spare = _first(
            lambda spare: not passes(layout.resized(-spare - 1, pool)), getattr(layout, pool) - 1
        )
        return layout.resized(-spare, pool)

    smaller = layout
    for pool in layout.pools:
        smaller = without_spares(smaller, pool)
    return layout if smaller == layout else _shrink(smaller, passes)


def _room(layout: Layout, most_gpus: int) -> int:
    """How many more replicas each pool could have."""
    return (most_gpus - layout.gpus) // (layout.tensor_parallel * len(layout.pools))


def _first(holds: Callable[[int], bool], limit: int) -> int:
    """The least number below `limit` for which it holds, or else `limit`. It gallops, since the answer is often 0."""
    low, high = 0, 0
    while high < limit and not holds(high):
        low, high = high + 1, 2 * high + 1
    return bisect_left(range(limit), True, low, min(high, limit), key=holds)
