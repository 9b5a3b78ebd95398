_target_: research.policies.Priority
max_batch_size: 128
token_budget: 8192
chunk_prefill: false
preemption: recompute
displacement: true
ageing_per_s: 0.0         # priority levels gained for each second since arrival
