# NVIDIA H100 SXM 80 GB
defaults: [datasheet, _self_]
name: h100
profile: h100
memory_gb: 85.0
memory_gb_per_s: 3350
tflops: 989
narrowest_float: fp8
host_gb_per_s: 64
link_gb_per_s: 450
link_latency_s: 2.0e-6
