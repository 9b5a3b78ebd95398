_target_: research.policies.LengthBucketed
max_batch_size: ${default:LengthBucketed.max_batch_size}
token_budget: ${default:LengthBucketed.token_budget}
chunk_prefill: ${default:LengthBucketed.chunk_prefill}
preemption: ${default:LengthBucketed.preemption}
plan_ahead: null          # null: as the class has it
# The longest context of each bucket but the last.
bucket_tokens: ${default:LengthBucketed.bucket_tokens}
