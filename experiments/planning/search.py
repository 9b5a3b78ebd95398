"""Finds the fewest GPUs of one type that meet the SLOs.

Every candidate is screened on a few of its replicas. The best is then sized whole and confirmed on
a fresh seed. If it needs more than it seemed to, those that came close get their turn.
"""

from dataclasses import dataclass, replace
from functools import partial

from experiments.planning.layouts import Layout, Pool
from experiments.planning.sizing import grow, room, shrink, size
from experiments.planning.trial import Trial
from experiments.planning.trials import Trials
from experiments.reports import terminal

MOST_FINALISTS = 3
PLAIN_ROUTER = "round_robin"


@dataclass(frozen=True)
class Found:
    """A layout that passed, and the evidence for it."""

    trial: Trial
    confirmation: Trial | None  # on a fresh seed; a trace has none
    fewer: list[Trial]  # how the next smaller layouts failed
    under_plain_router: Trial | None  # how it failed, if it needs another


class Search:
    """The search for one type of GPU. It starts from the `layouts` of its `Candidates`."""

    def __init__(self, trials: Trials, candidates: list[Layout], *, choose_router: bool) -> None:
        self._trials = trials
        self._candidates = candidates
        self._choose_router = choose_router
        self._failures: list[Trial] = []  # in screening
        self._finalists: set[Layout] = set()  # the candidates that have been sized whole

    def cheapest(self, most_gpus: int) -> Found | None:
        """Returns None if no candidate passes within `most_gpus`."""
        best = None
        for _ in range(MOST_FINALISTS):
            estimate = self._screen_all(most_gpus)
            if estimate is None:
                break
            self._finalists.add(estimate.smallest())
            sized = self._size_whole(estimate, most_gpus)
            if sized:
                best = sized
                most_gpus = sized.gpus - 1
                if sized.gpus <= estimate.gpus:
                    break
        return self._evidence(best) if best else None

    # Screening

    def _screen_all(self, most_gpus: int) -> Layout | None:
        """Returns the layout that seems to need the fewest GPUs."""
        leader = None
        description = f"Screening set-ups of {self._candidates[0].gpu}"
        with terminal.progress(description, len(self._candidates)) as advance:
            for candidate in self._candidates:
                trial = self._screen(candidate, most_gpus, has_rival=leader is not None)
                advance(1)
                if trial and (leader is None or _rank(trial) < _rank(leader)):
                    leader = trial
                    # A tie is worth a look only if the leader has little margin.
                    most_gpus = trial.layout.gpus if trial.close else trial.layout.gpus - 1
        return leader.layout if leader else None

    def _screen(self, candidate: Layout, most_gpus: int, *, has_rival: bool) -> Trial | None:
        """Returns the trial of its smallest size that passes, if that is within `most_gpus`."""
        if candidate in self._finalists or room(candidate, most_gpus) < 0:
            return None
        largest = candidate.resized(room(candidate, most_gpus, "replicas"), "replicas")
        if _is_hopeless(largest, self._failures, self._candidates[0].token_budget):
            return None
        if candidate.prefill_replicas:
            layout = self._size_pools(candidate, most_gpus)
        else:
            # Most that follow the first fail at any size, which one trial can show.
            is_first = candidate == self._candidates[0]
            if not is_first and not self._seems_to_pass(largest):
                return None
            layout = size(largest if has_rival else candidate, self._seems_to_pass, most_gpus)
        return self._trials.screen(layout) if layout else None

    def _size_pools(self, candidate: Layout, most_gpus: int) -> Layout | None:
        """Sizes the prefill pool beside an ample decode pool, and then the decode pool."""
        most_replicas = 1 + room(candidate, most_gpus, "replicas")
        guess = replace(
            candidate, replicas=most_replicas, prefill_replicas=(most_replicas + 1) // 2
        )
        most_with_ample = replace(guess, prefill_replicas=most_replicas).gpus
        prefill_passes = partial(self._seems_to_pass, pool="prefill_replicas")
        with_prefill = size(guess, prefill_passes, most_with_ample, "prefill_replicas")
        if with_prefill is None:
            return None
        largest = with_prefill.resized(room(with_prefill, most_gpus, "replicas"), "replicas")
        if not self._seems_to_pass(largest):
            return None
        return shrink(largest, self._seems_to_pass, "replicas")

    def _seems_to_pass(self, layout: Layout, pool: Pool = "replicas") -> bool:
        trial = self._trials.screen(layout, pool)
        if trial.broken and not layout.prefill_replicas:
            self._failures.append(trial)
        return not trial.broken

    # The whole fleet

    def _size_whole(self, estimate: Layout, most_gpus: int) -> Layout | None:
        if self._choose_router:
            estimate = replace(estimate, router="prefix")
        sized = size(estimate, self._passes, most_gpus)
        if sized and self._choose_router:
            sized = self._with_best_router(sized)
        return grow(sized, self._is_confirmed, most_gpus) if sized else None

    def _with_best_router(self, layout: Layout) -> Layout:
        """Takes another router if it saves a replica, and the plain one if it costs none."""
        by_load = shrink(replace(layout, router="least_loaded"), self._passes)
        if by_load.gpus < layout.gpus:
            layout = by_load
        plain = replace(layout, router=PLAIN_ROUTER)
        return shrink(plain, self._passes) if self._passes(plain) else layout

    def _passes(self, layout: Layout) -> bool:
        return not self._trials.fleet(layout).broken

    def _is_confirmed(self, layout: Layout) -> bool:
        return self._failure(layout) is None

    def _failure(self, layout: Layout) -> Trial | None:
        """Returns the run that the layout fails, on the user's seed or else on the fresh one."""
        trial = self._trials.fleet(layout)
        if trial.broken:
            return trial
        confirmation = self._trials.confirmation(layout)
        return confirmation if confirmation and confirmation.broken else None

    def _evidence(self, layout: Layout) -> Found:
        layout = shrink(layout, self._is_confirmed)
        smaller = [layout.resized(-1, pool) for pool in layout.pools if layout.size(pool) > 1]
        under_plain_router = None
        if layout.router not in (None, PLAIN_ROUTER):
            plain = replace(layout, router=PLAIN_ROUTER)
            under_plain_router = self._failure(plain)
            if under_plain_router is None:
                return self._evidence(plain)
        return Found(
            trial=self._trials.fleet(layout),
            confirmation=self._trials.confirmation(layout),
            fewer=[failure for failure in map(self._failure, smaller) if failure],
            under_plain_router=under_plain_router,
        )


def _rank(trial: Trial) -> tuple[int, float]:
    """Sorts the fewest GPUs first, and then the best attainment."""
    return trial.layout.gpus, -trial.attainment


def _is_hopeless(layout: Layout, failures: list[Trial], usual_budget: int) -> bool:
    """Whether the failures of single pools, of as many such replicas or more, rule a layout out."""
    alike = [
        failure
        for failure in failures
        if failure.layout.tensor_parallel == layout.tensor_parallel
        and failure.layout.gpus >= layout.gpus
    ]
    if any(_fails_likewise(layout, failure, usual_budget) for failure in alike):
        return True
    # A budget and a cap that each clearly failed are not tried together.
    clear = [failure.layout for failure in alike if failure.clearly_fails]
    budget_failed = any(each.token_budget == layout.token_budget for each in clear)
    cap_failed = any(each.max_batch_size == layout.max_batch_size for each in clear)
    return budget_failed and cap_failed and not layout.prefill_replicas


def _fails_likewise(layout: Layout, failure: Trial, usual_budget: int) -> bool:
    failed = failure.layout
    cap_mattered = failure.largest_batch >= min(failed.max_batch_size, layout.max_batch_size)
    # A budget above the usual, or a prefill pool, shares out the GPUs' time anew but adds little.
    had_budget = failed.token_budget >= min(layout.token_budget, usual_budget)
    overloaded = failure.regime == "overloaded" and had_budget
    if layout.prefill_replicas:
        return overloaded and not cap_mattered
    if overloaded and layout.max_batch_size <= failed.max_batch_size:
        return True
    return layout.token_budget == failed.token_budget and not cap_mattered
