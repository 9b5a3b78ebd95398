_target_: research.policies.Orca
max_batch_size: 128
token_budget: 8192
chunk_prefill: false
preemption: recompute
reservation: oracle       # or power_of_two, maximum
