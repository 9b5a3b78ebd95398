_target_: research.policies.SRPT
max_batch_size: 128
token_budget: 8192
chunk_prefill: false
preemption: recompute
predictor: learned        # or prompt, noisy_oracle, oracle
predictor_noise: 0.5
ageing_per_s: 0.0
