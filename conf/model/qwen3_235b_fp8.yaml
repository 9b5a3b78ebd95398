# 128 experts, in block fp8
defaults: [_common, _self_]
name: qwen3_235b_fp8
hub: Qwen/Qwen3-235B-A22B-FP8
config:
  model_type: qwen3_moe
  num_hidden_layers: 94
  hidden_size: 4096
  moe_intermediate_size: 1536
  num_attention_heads: 64
  head_dim: 128
  num_key_value_heads: 4
  num_experts: 128
  num_experts_per_tok: 8
  vocab_size: 151936
  max_position_embeddings: 40960
  quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}
