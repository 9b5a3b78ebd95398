from research import Policy


class FCFS(Policy):
    """Continuous batching in order of arrival: KV on demand, whole prompts inline with decodes.

    Orca's iteration-level scheduling (Yu et al., OSDI 2022) over paged KV (Kwon et al., SOSP 2023).
    These are the defaults of `Policy`.
    """
