# NVIDIA RTX PRO 6000, 96 GB
defaults: [datasheet, _self_]
name: rtx_pro_6000
profile: rtx_pro_6000
memory_gb: 102.0
memory_gb_per_s: 1597
tflops: 500
narrowest_float: fp4
host_gb_per_s: 64
link_gb_per_s: 16
link_latency_s: 2.0e-5
