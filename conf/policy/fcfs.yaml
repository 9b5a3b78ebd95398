_target_: research.policies.FCFS
max_batch_size: 128
token_budget: 2048
chunk_prefill: false
preemption: recompute
