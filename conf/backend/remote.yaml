# @package _global_
# `model`, `hardware`, `policy`, `kv` and `cluster` change nothing on the server. Set them to describe it, for `validate`.
defaults:
  - override /policy: vllm

backend:
  name: remote
  url: ???                  # of an OpenAI-compatible server, with or without /v1
  model: null               # null: the first that it lists
  api_key_env: OPENAI_API_KEY   # the environment variable that holds the key, if the server needs one
  timeout_s: 600.0          # of silence, after which a request fails
  extra_body: {}            # added to every request; a null value leaves that field out
