# @package _global_
# 32 requests at once, with eight seats.
defaults:
  - _sweep
  - override /backend: engine
  - override /workload: fixed

hydra:
  sweeper:
    params:
      policy: sequential,static,fcfs

policy:
  max_batch_size: 8
workload:
  requests: 32
  arrivals: all_at_once
  prompt_tokens: 32
  output_tokens: 32
  output_sigma: 0.6

experiment:
  title: No batching, static and continuous batching, on the real engine
  panels: {duration_s: Time to finish (s), utilization.busy: Share of time in steps, padding_share: Share of slots padded}
  findings:
    - {what: Time to finish, published: "-", metric: duration_s}
    - {what: No batching over static, published: "-", metric: duration_s, of: {policy: sequential}, over: {policy: static}}
    - {what: Static over continuous, published: "-", metric: duration_s, of: {policy: static}, over: {policy: fcfs}}
    - {what: Static looks busy, published: "-", metric: utilization.busy, of: {policy: static}}
    - {what: Its slots are empty, published: "-", metric: padding_share, of: {policy: static}}
