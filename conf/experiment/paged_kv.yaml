# @package _global_
# A pool of 16,000 tokens, so that memory is what limits the batch. Orca is told the true output lengths.
defaults:
  - _sweep
  - override /model: llama2_7b
  - override /hardware: a100
  - override /workload: fixed

hydra:
  sweeper:
    params:
      policy: orca,fcfs
      workload.output_tokens: 64,128,256,512

kv:
  blocks: 1000
workload:
  requests: 2000
  rate: 4.0
  prompt_tokens: 100
  prompt_sigma: 1.0
  max_prompt_tokens: 1024
  output_sigma: 0.9
  max_output_tokens: 2048
search:
  max_requests: 8000
slo: {ttft_s: 2.0, tpot_s: null}

experiment:
  title: Paged against reserved KV (PagedAttention)
  command: capacity
  axis: {workload.output_tokens: Median output (tokens)}
  panels: {capacity.rate_per_s: Capacity (requests/s), ratio: Paged over reserved}
  findings:
    - what: Capacity, paged over Orca with oracle lengths
      published: 1.7 to 2.7x (PagedAttention, SOSP 2023)
      metric: capacity.rate_per_s
      of: {policy: fcfs}
      over: {policy: orca}
