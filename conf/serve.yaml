defaults:
  - config
  - _self_
  - override backend: engine

admission:
  max_queue: 1024

server:
  host: 127.0.0.1
  port: 8000              # 0 takes a free one
  api_key_env: HEADWAY_API_KEY   # if this environment variable is set, /v1 needs its value as the key
  max_body_bytes: 2097152
  drain_s: 60.0           # how long shutdown waits for the requests in flight
  record_prompts: false   # put each prompt's token ids in traffic.jsonl, beside its lengths and time
