_target_: research.policies.Static
max_batch_size: 16
token_budget: 8192
chunk_prefill: false
preemption: recompute
