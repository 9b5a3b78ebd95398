_target_: research.policies.EDF
max_batch_size: ${default:EDF.max_batch_size}
token_budget: ${default:EDF.token_budget}
chunk_prefill: ${default:EDF.chunk_prefill}
preemption: ${default:EDF.preemption}
plan_ahead: null          # null: as the class has it
min_chunk_tokens: ${default:EDF.min_chunk_tokens}
