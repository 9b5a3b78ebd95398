_target_: research.policies.Sequential
max_batch_size: 1
token_budget: 2048
chunk_prefill: false
preemption: recompute
