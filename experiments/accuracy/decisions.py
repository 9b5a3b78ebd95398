"""Whether the simulator, given an engine run's arrivals and step times, schedules it as the engine did."""

import numpy as np

from engines.clients.prompts import Prompts
from experiments.accuracy.measurements import stored_setup
from experiments.folder import RunFolder
from research.costs import Costs, Roofline
from research.results.tables import Results
from simulator.cost.profile import Profile
from simulator.cost.step import CostModel
from simulator.replay import Recording, replay


def same_decisions(run: RunFolder) -> bool | None:
    """None where it cannot be told: for a cluster, with drafts, or if a policy knew lengths that an EOS cut short."""
    setup, about = stored_setup(run), run.summary["run"]
    workload = setup.workload()
    if about["simulated"] or setup.serving.speculation.draft_tokens or setup.cluster.size > 1:
        return None
    if (run.summary["used_oracle"] or setup.policy().padded) and any(
        job.stop_at_eos for job in workload.jobs
    ):
        return None
    costs: Costs = Roofline(**about["roofline"])
    if about["profile"] and (profile := Profile.load(str(run.path / "policy_profile.json"))).device:
        costs = CostModel(profile, profile.device.as_gpu(), setup.shape)
    outputs = [row["token_ids"] for row in run.outputs()]
    prompts = Prompts(workload.jobs, setup.shape.vocab, setup.seed)
    for row, (job, output) in enumerate(zip(workload.jobs, outputs, strict=True)):
        if (
            job.hashes and job.prompt_tokens < setup.shape.context_limit[0]
        ):  # the engine's cache went by these ids
            known = prompts.of(job)
            workload.jobs[row] = job.replace(token_ids=tuple(known))
            known += output
    recording = Recording.of(
        workload.jobs,
        run.requests(),
        run.all_steps(),
        outputs,
        closed_loop=bool(workload.concurrency),
    )
    record = replay(
        recording,
        setup.policy(),
        setup.serving.limits(setup.shape, about["kv_blocks"], about["swap_blocks"]),
        costs,
    )
    theirs, pieces = run.timeline(), list(Results(record, workload).timeline())
    columns = "request", "activity", "first_step", "steps", "tokens", "emitted"
    return all(
        np.array_equal(theirs[name], np.concatenate([piece[name] for piece in pieces]))
        for name in columns
    )
