_target_: research.policies.LengthBucketed
max_batch_size: 128
token_budget: 8192
chunk_prefill: false
preemption: recompute
bucket_tokens: [2048]     # the longest context of each bucket but the last
