# The medians and means of Microsoft's Azure LLM conversation trace of 2023 (CC-BY).
defaults: [fixed, _self_]
prompt_tokens: 1020
prompt_sigma: 0.5
max_prompt_tokens: 6000
output_tokens: 129
output_sigma: 1.1
max_output_tokens: 1000
