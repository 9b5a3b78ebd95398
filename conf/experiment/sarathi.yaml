# @package _global_
# Lognormals with Sarathi-Serve's medians and 90th percentiles. The paper drops requests of over
# 8,192 tokens, and here prompts are cut to that.
defaults:
  - _sweep
  - override /model: mistral_7b
  - override /hardware: a100
  - override /workload: fixed

hydra:
  sweeper:
    params:
      policy: prefill_first,chunked_prefill
      seed: 0,1,2

workload:
  requests: 1000
  rate: 1.0
  prompt_tokens: 1730
  prompt_sigma: 0.93
  max_prompt_tokens: 8192
  output_tokens: 415
  output_sigma: 0.545
search:
  max_requests: 4000
slo: {ttft_s: null, tpot_s: null, itl_p99_s: 0.1, queue_p50_s: 2.0}

experiment:
  title: The capacity of chunked against prefill-first scheduling (Sarathi-Serve)
  command: capacity
  panels: {capacity.rate_per_s: Capacity (requests/s), itl_s.p99: p99 gap between tokens (s)}
  findings:
    - what: Capacity, chunked over prefill-first
      published: 2.6x (Sarathi-Serve, OSDI 2024)
      metric: capacity.rate_per_s
      of: {policy: chunked_prefill}
      over: {policy: prefill_first}
