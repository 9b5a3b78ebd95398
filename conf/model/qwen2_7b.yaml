defaults: [_common, _self_]
name: qwen2_7b
hub: Qwen/Qwen2.5-7B-Instruct
config:
  model_type: qwen2
  num_hidden_layers: 28
  hidden_size: 3584
  intermediate_size: 18944
  num_attention_heads: 28
  num_key_value_heads: 4
  vocab_size: 152064
  max_position_embeddings: 32768
  rope_theta: 1000000.0
  rms_norm_eps: 1.0e-6
  tie_word_embeddings: false
