defaults: [_common, _self_]
name: mistral_7b
hub: mistralai/Mistral-7B-Instruct-v0.2
config:
  model_type: mistral
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 32000
  max_position_embeddings: 32768
  rope_theta: 1000000.0
  rms_norm_eps: 1.0e-5
  tie_word_embeddings: false
