_target_: research.policies.SJF
max_batch_size: 128
token_budget: 8192
chunk_prefill: false
preemption: recompute
predictor: prompt         # or learned, noisy_oracle, oracle
predictor_noise: 0.5      # of noisy_oracle: the standard deviation of its log error
ageing_per_s: 0.0         # steps taken off its size for each second since arrival
