# NVIDIA A100 SXM 80 GB
defaults: [datasheet, _self_]
name: a100
profile: a100
memory_gb: 85.1
memory_gb_per_s: 2039
tflops: 312
host_gb_per_s: 32
link_gb_per_s: 300
link_latency_s: 2.0e-6
