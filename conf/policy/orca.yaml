_target_: research.policies.Orca
max_batch_size: ${default:Orca.max_batch_size}
token_budget: ${default:Orca.token_budget}
chunk_prefill: ${default:Orca.chunk_prefill}
preemption: ${default:Orca.preemption}
plan_ahead: null          # null: as the class has it
# One of oracle, power_of_two or maximum.
reservation: ${default:Orca.reservation}
