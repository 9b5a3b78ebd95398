# An example: interactive users, ordinary API traffic, and offline jobs. A tier without an SLO has that of `slo`.
premium: {share: 0.1, priority: 0, ttft_s: 0.5, tpot_s: 0.03, max_batch_size: null, max_context_tokens: null}
standard: {share: 0.6, priority: 1, max_batch_size: null, max_context_tokens: null}
batch: {share: 0.3, priority: 2, ttft_s: 60.0, tpot_s: 0.5, max_batch_size: null, max_context_tokens: null}
