_target_: research.policies.Fair
max_batch_size: 128
token_budget: 8192
chunk_prefill: false
preemption: recompute
output_weight: 2.0        # what an output token counts for, in prompt tokens
