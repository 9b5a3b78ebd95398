_target_: research.policies.MLFQ
max_batch_size: ${default:MLFQ.max_batch_size}
token_budget: ${default:MLFQ.token_budget}
chunk_prefill: ${default:MLFQ.chunk_prefill}
preemption: ${default:MLFQ.preemption}
plan_ahead: null          # null: as the class has it
levels: ${default:MLFQ.levels}
# Promote a request that has not run for this long.
starvation_s: ${default:MLFQ.starvation_s}
