_target_: research.policies.Fair
max_batch_size: ${default:Fair.max_batch_size}
token_budget: ${default:Fair.token_budget}
chunk_prefill: ${default:Fair.chunk_prefill}
preemption: ${default:Fair.preemption}
plan_ahead: null          # null: as the class has it
# What an output token counts for, in prompt tokens.
output_weight: ${default:Fair.output_weight}
