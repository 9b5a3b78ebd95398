# 8 experts, in 16 bits
defaults: [_common, _self_]
name: mixtral_8x7b
hub: mistralai/Mixtral-8x7B-Instruct-v0.1
config:
  model_type: mixtral
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  num_local_experts: 8
  num_experts_per_tok: 2
  vocab_size: 32000
  max_position_embeddings: 32768
