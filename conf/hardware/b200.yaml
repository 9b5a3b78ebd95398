# NVIDIA B200 SXM 180 GB
defaults: [datasheet, _self_]
name: b200
profile: b200
memory_gb: 193.3
memory_gb_per_s: 7700
tflops: 2250
narrowest_float: fp4
host_gb_per_s: 64
link_gb_per_s: 900
link_latency_s: 2.0e-6
