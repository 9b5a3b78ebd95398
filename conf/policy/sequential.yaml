_target_: research.policies.Sequential
max_batch_size: 1
token_budget: 8192
chunk_prefill: false
preemption: recompute
