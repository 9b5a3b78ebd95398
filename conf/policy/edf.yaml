_target_: research.policies.EDF
max_batch_size: 128
token_budget: 2048
chunk_prefill: true
preemption: recompute
min_chunk_tokens: 128
