# @package _global_
# Four H100s: all with chunked prefill, or one or two of them as a prefill pool.
defaults:
  - _sweep
  - override /workload: summarization

hydra:
  sweeper:
    params:
      cluster.prefill_replicas: 0,1,2
      slo.itl_p99_s: 0.012,0.015,0.02,0.03,0.05

cluster:
  replicas: ${pick:${cluster.prefill_replicas},{1:3,2:2},4}
  router: least_loaded
  prefill_policy: {token_budget: 8192}
policy:                   # the largest chunk that each limit allows
  token_budget: ${pick:${slo.itl_p99_s},{0.012:128,0.015:256,0.02:384,0.03:768},1536}
workload:
  requests: 2000
  rate: 16
slo: {ttft_s: 2.0, tpot_s: null}

experiment:
  title: Chunked prefill against disaggregation, on four GPUs
  command: capacity
  axis: {slo.itl_p99_s: Limit on the p99 gap between tokens (s)}
  panels: {capacity.rate_per_s: Capacity (requests/s), ttft_s.mean: Mean TTFT at capacity (s)}
  findings:
    - what: Capacity, 2 prefill + 2 decode over chunked
      published: No single figure
      metric: capacity.rate_per_s
      of: {cluster.prefill_replicas: 2}
      over: {cluster.prefill_replicas: 0}
