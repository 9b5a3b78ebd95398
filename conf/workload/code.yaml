# The medians and means of Microsoft's Azure LLM code trace of 2023 (CC-BY).
defaults: [fixed, _self_]
prompt_tokens: 1469
prompt_sigma: 0.9
max_prompt_tokens: 7437
output_tokens: 13
output_sigma: 1.25
max_output_tokens: 825
