# @package _global_
# Nine short requests to each long one, in three tiers, around the rate that 16 seats can serve.
defaults:
  - _sweep
  - override /workload: mixed
  - override /tiers: three

hydra:
  sweeper:
    params:
      policy: fcfs,sjf,priority
      workload.rate: 6,8,10,11,12

policy:
  max_batch_size: 16
workload:
  requests: 4000

experiment:
  title: FCFS against SJF against priority, and who starves
  panels: {ttft_s.p50: Median TTFT (s), ttft_s.max: Longest TTFT (s), tiers.batch.ttft_s.mean: Mean TTFT of the last tier (s)}
  findings:
    - {what: Median TTFT, published: "-", metric: ttft_s.p50, of: {workload.rate: 11}}
    - {what: Longest TTFT, published: "-", metric: ttft_s.max, of: {workload.rate: 11}}
    - {what: Mean TTFT of the last tier, published: "-", metric: tiers.batch.ttft_s.mean, of: {workload.rate: 11}}
