defaults:
  - _self_
  - model: llama3_8b
  - hardware: h100
  - policy: chunked_prefill
  - workload: chat
  - tiers: none
  - backend: simulator
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
report: true
perfetto: false           # also write trace.json, for ui.perfetto.dev

kv:
  block_size: 16
  blocks: null            # usable blocks; null derives them from memory
  swap_blocks: null       # null: as many as `blocks` (on the engine, at most 4 GiB)
  prefix_cache: true
  host_cache_blocks: 0    # evicted prefixes move to this many blocks of host memory
  dtype: auto             # simulator: bf16 or fp8; auto is what the checkpoint declares

frontend:                 # simulator: from a request's arrival until the scheduler has it; null is the profile's
  request_s: null
  token_s: null           # more for each prompt token

admission:
  max_queue: null         # an arrival that finds this many waiting is rejected
  timeout_s: null         # a request not yet scheduled after this long times out

speculation:
  draft_tokens: 0
  draft_model: null       # engine: a hub name or folder; null is n-gram lookup
  acceptance_rate: 0.7    # simulator: the chance that each draft is right
  draft_cost: 0.05        # simulator: time to draft one token, in decode steps of the model

cluster:
  replicas: 1             # with a prefill pool, these only decode
  prefill_replicas: 0
  router:                 # or simply cluster.router=NAME
    _target_: round_robin # least_loaded, power_of_two, prefix, or your own module.Class
  prefill_policy:         # where the prefill pool differs from `policy`
    max_batch_size: null
    token_budget: null
    chunk_prefill: null
    preemption: null
  # Simulator: each GPU's network link, for KV hand-offs. The default is a 400 Gbit/s card.
  link_gb_per_s: ${headway.pick:${hardware.name},{constant:null},50.0}
  link_latency_s: ${headway.pick:${hardware.name},{constant:0.0},1.0e-4}

sampling:                 # engine and remote; each request gets its own seed from `seed`
  temperature: 0.0
  top_k: null
  top_p: 1.0
  stop: []

slo:
  ttft_s: ${headway.pick:${backend.name},{engine:10.0},1.0}
  tpot_s: ${headway.pick:${backend.name},{engine:0.5},0.05}
  e2e_s: null
  # The rest is what `capacity` and `plan` hold to.
  attainment: 0.9         # the share of requests that must be within all of those limits
  ttft_percentile: null   # such as 99: that limit is then held alone, at this percentile
  tpot_percentile: null
  e2e_percentile: null
  itl_p99_s: null
  queue_p50_s: null

search:                   # by `capacity` and `plan`
  max_requests: null      # the most to lengthen a synthetic workload to; null: 256,000 if simulated, else as it is

sweep:
  baseline: null          # the policy, or other swept value, that the rest are compared with; null is the first
  window_s: null          # [start, end]: the time that figures cover; null is each run's steady window
  warmup_s: 0.0           # or from this time to each run's end
  metrics: null           # the columns of results.csv to plot and tabulate, such as [ttft_s.p99,goodput_per_s]

wandb:                    # each is W&B's own variable, if that is set
  mode: ${headway.wandb_env:WANDB_MODE,offline}
  project: ${headway.wandb_env:WANDB_PROJECT,headway}
  entity: ${headway.wandb_env:WANDB_ENTITY,null}
  group: ${headway.wandb_env:WANDB_RUN_GROUP,null}  # null: a sweep's runs are grouped by its folder's name

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  job:
    chdir: false
  callbacks:
    sweep:
      _target_: experiments.cli.SweepEnd
