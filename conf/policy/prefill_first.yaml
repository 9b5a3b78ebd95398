_target_: research.policies.PrefillFirst
max_batch_size: ${default:PrefillFirst.max_batch_size}
token_budget: ${default:PrefillFirst.token_budget}
chunk_prefill: ${default:PrefillFirst.chunk_prefill}
preemption: ${default:PrefillFirst.preemption}
plan_ahead: null          # null: as the class has it
