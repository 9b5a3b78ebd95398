# Nine short requests to each long one, to show head-of-line blocking. An invented shape.
defaults: [fixed, _self_]
prompt_tokens: 200
output_tokens: 50
length_spread: 0.5
long_share: 0.1
long_scale: 20.0
