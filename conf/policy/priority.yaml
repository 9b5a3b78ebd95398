_target_: research.policies.Priority
max_batch_size: ${default:Priority.max_batch_size}
token_budget: ${default:Priority.token_budget}
chunk_prefill: ${default:Priority.chunk_prefill}
preemption: ${default:Priority.preemption}
plan_ahead: null          # null: as the class has it
displacement: ${default:Priority.displacement}
# Priority levels gained for each second since arrival.
ageing_per_s: ${default:Priority.ageing_per_s}
