# Latent attention and 256 experts, in block fp8. R1 has the same shape
defaults: [_common, _self_]
name: deepseek_v3
hub: deepseek-ai/DeepSeek-V3
config:
  model_type: deepseek_v3
  num_hidden_layers: 61
  first_k_dense_replace: 3
  hidden_size: 7168
  intermediate_size: 18432
  moe_intermediate_size: 2048
  num_attention_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  vocab_size: 129280
  max_position_embeddings: 163840
  quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}
