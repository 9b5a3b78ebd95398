defaults: [_common, _self_]
name: codellama_34b
hub: codellama/CodeLlama-34b-Instruct-hf
config:
  model_type: llama
  num_hidden_layers: 48
  hidden_size: 8192
  intermediate_size: 22016
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 32000
  max_position_embeddings: 16384
  rope_theta: 1000000.0
  rms_norm_eps: 1.0e-5
  tie_word_embeddings: false
