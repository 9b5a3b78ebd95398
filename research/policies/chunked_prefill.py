from research import Policy


class ChunkedPrefill(Policy):
    """Stall-free batching: all decodes, then unfinished prompts, then new ones, under one budget.

    Sarathi-Serve (Agrawal et al., OSDI 2024). The budget is a setting here; the paper derives it
    from the SLO.
    """

    token_budget = 512
    chunk_prefill = True
