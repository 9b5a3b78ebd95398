_target_: research.policies.Dynamic
max_batch_size: ${default:Dynamic.max_batch_size}
token_budget: ${default:Dynamic.token_budget}
chunk_prefill: ${default:Dynamic.chunk_prefill}
preemption: ${default:Dynamic.preemption}
plan_ahead: null          # null: as the class has it
window_s: ${default:Dynamic.window_s}
