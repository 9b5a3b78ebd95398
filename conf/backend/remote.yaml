# @package _global_
# `model`, `hardware`, `policy`, `kv` and `cluster` change nothing on the server. Set them to describe it, for `validate`.
defaults:
  - override /policy: vllm

backend:
  name: remote
  url: ???                  # of an OpenAI-compatible server, with or without /v1
  model: null               # null: the first that it lists
  prompts: token_ids        # or text, or chat, for a server that takes no ids; both need the model's tokenizer
  fresh_prompts: true       # false: the same prompts in every run, which the server may have cached
  policy_fields: false      # send each request's tenant, session, tier and extra columns, for a policy inside vLLM
  api_key_env: OPENAI_API_KEY   # the environment variable that holds the key, if the server needs one
  timeout_s: 600.0          # of silence, after which a request fails
  extra_body: {}            # added to every request; a null value leaves that field out
