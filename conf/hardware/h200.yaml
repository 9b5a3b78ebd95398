# NVIDIA H200 SXM 141 GB
defaults: [datasheet, _self_]
name: h200
profile: h200
memory_gb: 150.1
memory_gb_per_s: 4800
tflops: 989
narrowest_float: fp8
host_gb_per_s: 64
link_gb_per_s: 450
link_latency_s: 2.0e-6
