_target_: research.policies.PrefillFirst
max_batch_size: 128
token_budget: 8192
chunk_prefill: false
preemption: recompute
