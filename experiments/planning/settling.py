"""How `capacity` and `plan` make sure that an answer does not rest on too short a run.

A run starts from an empty server, so a short one flatters it. Both commands therefore lengthen a
synthetic workload, and check their answer on a fresh seed. `rates.py` and `trials.py` say how far.
"""

from experiments.config import Setup
from research.results.tables import Results
from research.workloads.settings import Trace

GROWTH = 4  # from one length of workload to the next
ENOUGH_REQUESTS = 8_000  # chance alone then moves the load by about 1%
MOST_SIMULATED_REQUESTS = 256_000
STEADY_S = 300.0  # the traffic that shows a load to be sustained
LEAST_TRACE_REQUESTS = 1_000
LEAST_TRACE_STAYS = 4
FRESH_SEED_OFFSET = 1_000_003  # far from the seeds of any sweep


def longer(setup: Setup, requests: int) -> int | None:
    """Returns the next length to try after this many requests, or None if there is none."""
    most = most_requests(setup)
    if requests >= most:
        return None
    return min(requests * GROWTH, most)


def is_long_enough(setup: Setup, requests: int) -> bool:
    """Returns whether an answer may rest on so many requests. A user may settle for fewer."""
    return requests >= min(ENOUGH_REQUESTS, most_requests(setup) or ENOUGH_REQUESTS)


def shows_enough(requests: int, span_s: float, stay_s: float) -> bool:
    """Returns whether a trace or a ramp, which need have no steady state, is long enough."""
    return requests >= LEAST_TRACE_REQUESTS and span_s >= max(STEADY_S, LEAST_TRACE_STAYS * stay_s)


def span_and_stay_s(results: Results) -> tuple[float, float]:
    """Returns for how long conversations kept arriving, and how long one lasted on average."""
    requests = results.requests
    starts_s = requests["arrival_s"][[job.follows is None for job in results.jobs]]
    followed = {job.follows for job in results.jobs}
    ends_s = requests["ended_s"][[job.id not in followed for job in results.jobs]]
    return float(starts_s.max()), float(ends_s.mean() - starts_s.mean())


def with_fresh_seed(setup: Setup) -> Setup:
    return setup.with_seed(setup.settings.seed + FRESH_SEED_OFFSET)


def why_unsettled(setup: Setup, requests: int) -> str:
    """Words the warning for an answer that had not settled at the longest workload there was."""
    return f"this answer has not settled, since {too_few(setup, requests)}"


def too_few(setup: Setup, requests: int) -> str:
    if isinstance(setup.settings.traffic, Trace):
        remedy = "use a longer trace, or a synthetic workload with its lengths"
    elif setup.settings.traffic.end_rate:
        remedy = "raise workload.requests"
    else:
        remedy = "raise search.max_requests"
    return f"{requests:,} requests are too few to tell what load is sustained; {remedy}"


def most_requests(setup: Setup) -> int:
    """A trace cannot be lengthened, and a real server's time is spent only when asked for."""
    settings = setup.settings
    if isinstance(settings.traffic, Trace):
        return 0
    if settings.search.max_requests:
        return settings.search.max_requests
    return MOST_SIMULATED_REQUESTS if settings.backend == "simulator" else 0
