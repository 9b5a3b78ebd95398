# 32 experts in mxfp4, and a window in every other layer
defaults: [_common, _self_]
name: gpt_oss_20b
hub: openai/gpt-oss-20b
config:
  model_type: gpt_oss
  num_hidden_layers: 24
  hidden_size: 2880
  intermediate_size: 2880
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  sliding_window: 128
  num_local_experts: 32
  num_experts_per_tok: 4
  vocab_size: 201088
  max_position_embeddings: 131072
  quantization_config: {quant_method: mxfp4, modules_to_not_convert: [self_attn]}
