_target_: research.policies.Sequential
max_batch_size: ${default:Sequential.max_batch_size}
token_budget: ${default:Sequential.token_budget}
chunk_prefill: ${default:Sequential.chunk_prefill}
preemption: ${default:Sequential.preemption}
plan_ahead: null          # null: as the class has it
