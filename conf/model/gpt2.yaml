defaults: [_common, _self_]
name: gpt2
hub: openai-community/gpt2
config:
  model_type: gpt2
  n_layer: 12
  n_embd: 768
  n_head: 12
  vocab_size: 50257
  n_positions: 1024
