defaults: [_common, _self_]
name: llama3_70b
hub: meta-llama/Llama-3.1-70B-Instruct
config:
  model_type: llama
  num_hidden_layers: 80
  hidden_size: 8192
  intermediate_size: 28672
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 131072
  rope_theta: 500000.0
  rms_norm_eps: 1.0e-5
  tie_word_embeddings: false
  rope_scaling: {rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 4.0, original_max_position_embeddings: 8192}
