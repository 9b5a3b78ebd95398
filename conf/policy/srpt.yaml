_target_: research.policies.SRPT
max_batch_size: ${default:SRPT.max_batch_size}
token_budget: ${default:SRPT.token_budget}
chunk_prefill: ${default:SRPT.chunk_prefill}
preemption: ${default:SRPT.preemption}
plan_ahead: null          # null: as the class has it
# One of prompt, learned, noisy_oracle or oracle.
predictor: ${default:SRPT.predictor}
predictor_noise: ${default:SRPT.predictor_noise}
ageing_per_s: ${default:SRPT.ageing_per_s}
