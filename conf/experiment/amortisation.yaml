# @package _global_
# Each closed-loop client keeps one seat of the batch taken.
defaults:
  - _sweep
  - override /policy: fcfs
  - override /workload: fixed

hydra:
  sweeper:
    params:
      workload.concurrency: 1,2,4,8,16,32,64,128,256

policy:
  max_batch_size: 256
workload:
  requests: 1024
  prompt_tokens: 128
  output_tokens: 512

experiment:
  title: Batching amortises the read of the weights
  axis: {workload.concurrency: Batch size}
  panels: {output_tokens_per_s: Output tokens/s, tpot_s.mean: Mean TPOT (s)}
  findings:
    - what: Throughput, batch 64 over 1
      published: "-"
      metric: output_tokens_per_s
      of: {workload.concurrency: 64}
      over: {workload.concurrency: 1}
    - what: Each user's TPOT, batch 64 over 1
      published: "-"
      metric: tpot_s.mean
      of: {workload.concurrency: 64}
      over: {workload.concurrency: 1}
