# @package _global_
# Outputs are a token or two. Prompts are uniform on 100 to 4,000 at sigma 0, else lognormal around 512.
defaults:
  - _sweep
  - override /policy: static
  - override /workload: fixed

hydra:
  sweeper:
    params:
      workload.prompt_sigma: 0,0.5,1
      policy.max_batch_size: 4,8,16,32,64

workload:
  requests: 3200
  arrivals: all_at_once
  prompt_tokens: ${headway.pick:${workload.prompt_sigma},{0:2050},512}
  length_spread: ${headway.pick:${workload.prompt_sigma},{0:0.9512},0.0}
  output_tokens: 1

experiment:
  title: The padding waste of static batches
  axis: {policy.max_batch_size: Batch size}
  panels: {padding_share: Share of slots padded, requests_per_s: Requests/s}
  findings:
    - what: 32 lengths uniform on 100 to 4,000
      published: about 47%, by order statistics
      metric: padding_share
      of: {workload.prompt_sigma: 0, policy.max_batch_size: 32}
    - {what: Skewed lengths, published: "-", metric: padding_share, of: {workload.prompt_sigma: 1}}
