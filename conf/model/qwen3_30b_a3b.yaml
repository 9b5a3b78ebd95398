# 128 experts, in 16 bits
defaults: [_common, _self_]
name: qwen3_30b_a3b
hub: Qwen/Qwen3-30B-A3B
config:
  model_type: qwen3_moe
  num_hidden_layers: 48
  hidden_size: 2048
  moe_intermediate_size: 768
  num_attention_heads: 32
  head_dim: 128
  num_key_value_heads: 4
  num_experts: 128
  num_experts_per_tok: 8
  vocab_size: 151936
  max_position_embeddings: 40960
