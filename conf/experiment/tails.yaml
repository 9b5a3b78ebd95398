# @package _global_
# One request in ten is premium. Only `priority` treats it differently.
defaults:
  - _sweep
  - override /workload: chat

hydra:
  sweeper:
    params:
      policy: fcfs,length_bucketed,priority
      policy.max_batch_size: 24,32,64,128

workload:
  requests: 4000
  rate: 10
tiers:
  premium: {share: 0.1, priority: 0}
  standard: {share: 0.9, priority: 1}

experiment:
  title: The price of continuous batching, and what batch caps, length buckets and tiers buy back
  axis: {policy.max_batch_size: Batch cap}
  panels: {tpot_s.p99: p99 TPOT (s), ttft_s.p99: p99 TTFT (s), tiers.premium.ttft_s.p99: p99 TTFT of premium (s)}
  findings:
    - {what: "TPOT, p99 over median", published: "-", metric: tpot_s.p99, per: tpot_s.p50, of: {policy: fcfs}}
    - what: The same with length buckets
      published: "-"
      metric: tpot_s.p99
      per: tpot_s.p50
      of: {policy: length_bucketed, policy.max_batch_size: 128}
    - {what: p99 TTFT of premium, published: "-", metric: tiers.premium.ttft_s.p99, of: {policy.max_batch_size: 24}}
