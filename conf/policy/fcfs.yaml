_target_: research.policies.FCFS
max_batch_size: ${default:FCFS.max_batch_size}
token_budget: ${default:FCFS.token_budget}
chunk_prefill: ${default:FCFS.chunk_prefill}
preemption: ${default:FCFS.preemption}
plan_ahead: null          # null: as the class has it
