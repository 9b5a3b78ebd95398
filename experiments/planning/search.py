"""Finds the fewest GPUs of one type that meet the SLOs.

Candidates are screened on a sample of the workload, and the best are then sized on all of it.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from experiments.config.commands import PlanSettings
from experiments.planning.trials import Layout, Pool, Trial, Trials

Passes = Callable[[Layout], bool]


class Search:
    def __init__(self, settings: PlanSettings, sample: Trials, whole: Trials) -> None:
        self._settings = settings
        self._sample = sample
        self._whole = whole

    def cheapest(self, gpu: str) -> list[Trial]:
        """Returns the layouts that passed on the whole workload, which may be none.

        A layout is tried on it only if it could need fewer GPUs than all that have passed.
        """
        confirmed: list[Trial] = []
        for layout in sorted(self._screen_all(gpu), key=self._promise):
            if any(trial.layout.gpus <= layout.gpus for trial in confirmed):
                continue
            sized = _size(layout, self._whole.passes, self._settings.max_gpus)
            if sized:
                confirmed.append(self._whole.of(self._retune(sized, self._passes_both)))
        return confirmed

    def one_fewer(self, layout: Layout) -> list[Trial]:
        """Tries a replica less in each pool that has a spare, or else replicas of half the size."""
        smaller = [layout.resized(-1, pool) for pool in layout.pools if layout.size(pool) > 1]
        half = layout.tensor_parallel // 2
        if not smaller and half in self._settings.tensor_parallel:
            smaller = [replace(layout, tensor_parallel=half)]
        return [self._whole.of(each) for each in smaller]

    def _promise(self, layout: Layout) -> tuple[int, float]:
        """Sorts the fewest GPUs first, and then the best attainment."""
        return layout.gpus, -self._sample.of(layout).summary["slo_attainment"]

    def _screen_all(self, gpu: str) -> list[Layout]:
        """Returns the smallest layout of each kind that passes on the sample."""
        settings = self._settings
        screened: list[Layout] = []
        for prefill_replicas in (0, 1) if settings.disaggregated else (0,):
            for ways in sorted(settings.tensor_parallel):
                fewest = min((layout.gpus for layout in screened), default=settings.max_gpus)
                slack = fewest // 4 + prefill_replicas  # the sample may mislead a little
                smallest = Layout(
                    gpu,
                    tensor_parallel=ways,
                    replicas=1,
                    prefill_replicas=prefill_replicas,
                    token_budget=0,  # `_variants` fills in these two
                    max_batch_size=0,
                )
                layout = self._screen(smallest, min(fewest + slack, settings.max_gpus))
                if layout:
                    screened.append(layout)
        return screened

    def _screen(self, smallest: Layout, most_gpus: int) -> Layout | None:
        """Grows a layout until it passes on the sample. Returns None if it never does."""
        passes = self._sample.passes
        likeliest = self._variants(smallest)[0]
        if likeliest.gpus > most_gpus or not self._sample.of(likeliest).summary:
            return None
        sized = _size(likeliest, passes, most_gpus)
        if sized is None:  # another budget or cap may still pass, at the largest size
            largest = likeliest.resized(_room(likeliest, most_gpus))
            sized = next(filter(passes, self._variants(largest)), None)
        return self._retune(sized, passes) if sized else None

    def _retune(self, layout: Layout, passes: Passes) -> Layout:
        """Returns a smaller layout if another budget and cap allow one, or else this one."""
        smaller = _shrink(layout, lambda each: any(map(passes, self._variants(each))))
        if smaller == layout:
            return layout
        return next(filter(passes, self._variants(smaller)))

    def _variants(self, layout: Layout) -> list[Layout]:
        """Returns the layout under each budget and cap, the likeliest to pass first."""
        caps = sorted(self._settings.max_batch_sizes, reverse=True)
        budgets = sorted(self._settings.token_budgets)
        if layout.prefill_replicas:
            budgets = [max(budgets)]  # no decode waits for a prefill pool's steps
        else:
            middle = budgets.pop(len(budgets) // 2)
            budgets = [middle, *budgets]
        return [
            replace(layout, token_budget=budget, max_batch_size=cap)
            for budget in budgets
            for cap in caps
        ]

    def _passes_both(self, layout: Layout) -> bool:
        return self._sample.passes(layout) and self._whole.passes(layout)


def _size(layout: Layout, passes: Passes, most_gpus: int) -> Layout | None:
    """Returns a layout that passes, and would not with a replica less in either pool."""
    room = _room(layout, most_gpus)
    extra = _first(lambda count: passes(layout.resized(count)), room + 1)
    if extra > room:
        return None
    return _shrink(layout.resized(extra), passes)


def _shrink(layout: Layout, passes: Passes) -> Layout:
    """Takes replicas from the pools in turn, until none has one to spare."""
    while True:
        before = layout
        for pool in layout.pools:
            layout = _without_spares(layout, pool, passes)
        if layout == before:
            return layout


def _without_spares(layout: Layout, pool: Pool, passes: Passes) -> Layout:
    def needs_the_rest(removed: int) -> bool:
        return not passes(layout.resized(-(removed + 1), pool))

    spares = _first(needs_the_rest, layout.size(pool) - 1)
    return layout.resized(-spares, pool)


def _room(layout: Layout, most_gpus: int) -> int:
    """Returns how many more replicas each pool could have."""
    return (most_gpus - layout.gpus) // (layout.tensor_parallel * len(layout.pools))


def _first(holds: Callable[[int], bool], limit: int) -> int:
    """Returns the least number below `limit` for which it holds, or else `limit`.

    It gallops before it bisects, since the answer is often 0.
    """
    low = high = 0
    while high < limit and not holds(high):
        low = high + 1
        high = 2 * high + 1
    return bisect_left(range(limit), True, lo=low, hi=min(high, limit), key=holds)
