# The medians of Vidur's arXiv summarisation lengths (MIT), whose prompts stop near 4,000 tokens.
defaults: [fixed, _self_]
prompt_tokens: 2730
prompt_sigma: 0.4
max_prompt_tokens: 4000
output_tokens: 167
output_sigma: 1.05
max_output_tokens: 3850
