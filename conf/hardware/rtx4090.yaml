# NVIDIA GeForce RTX 4090, 24 GB
defaults: [datasheet, _self_]
name: rtx4090
profile: rtx4090
memory_gb: 25.25
memory_gb_per_s: 1008
tflops: 165
narrowest_float: fp8
host_gb_per_s: 32
link_gb_per_s: 16
link_latency_s: 2.0e-5
