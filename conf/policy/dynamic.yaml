_target_: research.policies.Dynamic
max_batch_size: 16
token_budget: 8192
chunk_prefill: false
preemption: recompute
window_s: 0.05
