_target_: research.policies.Static
max_batch_size: ${default:Static.max_batch_size}
token_budget: ${default:Static.token_budget}
chunk_prefill: ${default:Static.chunk_prefill}
preemption: ${default:Static.preemption}
plan_ahead: null          # null: as the class has it
