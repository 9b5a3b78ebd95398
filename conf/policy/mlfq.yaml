_target_: research.policies.MLFQ
max_batch_size: 128
token_budget: 8192
chunk_prefill: false
preemption: recompute
levels: 12
starvation_s: null        # promote a request that has not run for this long
