# @package _global_
# Each run's seat chart shows the stalls themselves.
defaults:
  - _sweep
  - override /workload: fixed

hydra:
  sweeper:
    params:
      policy: prefill_first,fcfs,chunked_prefill
      workload.prompt_tokens: 256,1024,4096,16384

workload:
  requests: 200
  rate: 0.8
  output_tokens: 512

experiment:
  title: Blocking, inline and chunked prefill
  axis: {workload.prompt_tokens: Prompt length (tokens)}
  panels: {itl_s.max: Longest gap between tokens (s), itl_s.p50: Median gap between tokens (s), ttft_s.mean: Mean TTFT (s)}
  findings:
    - what: Longest gap
      published: Stalls of seconds, which chunks remove (Sarathi-Serve, OSDI 2024)
      metric: itl_s.max
      of: {workload.prompt_tokens: 16384}
    - what: The price, in TTFT over inline
      published: "-"
      metric: ttft_s.mean
      of: {policy: chunked_prefill, workload.prompt_tokens: 16384}
      over: {policy: fcfs}
