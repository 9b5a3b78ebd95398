_target_: research.policies.ChunkedPrefill
max_batch_size: ${default:ChunkedPrefill.max_batch_size}
token_budget: ${default:ChunkedPrefill.token_budget}
chunk_prefill: ${default:ChunkedPrefill.chunk_prefill}
preemption: ${default:ChunkedPrefill.preemption}
plan_ahead: null          # null: as the class has it
