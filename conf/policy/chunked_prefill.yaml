_target_: research.policies.ChunkedPrefill
max_batch_size: 128
token_budget: 512
chunk_prefill: true
preemption: recompute
