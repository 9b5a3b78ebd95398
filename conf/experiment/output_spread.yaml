# @package _global_
# More arrive than any policy can serve, so throughput is at its limit.
defaults:
  - _sweep
  - override /workload: fixed

hydra:
  sweeper:
    params:
      policy: static,dynamic,fcfs
      workload.output_sigma: 0,0.5,1,1.5

policy:
  max_batch_size: 32
workload:
  requests: 1024
  rate: 100

experiment:
  title: Continuous against static and dynamic batching, as output lengths spread out
  axis: {workload.output_sigma: Spread of output lengths (lognormal sigma)}
  panels: {output_tokens_per_s: Output tokens/s, padding_share: Share of slots padded}
  findings:
    - what: Throughput over static
      published: 36.9x at equal latency (Orca, OSDI 2022)
      metric: output_tokens_per_s
      of: {policy: fcfs}
      over: {policy: static}
    - {what: Over dynamic, published: "-", metric: output_tokens_per_s, of: {policy: fcfs}, over: {policy: dynamic}}
