# Any GPU, from its datasheet: set the three required numbers. Results are labelled uncalibrated.
name: datasheet
profile: null             # a shipped profile's name, or a file from `calibrate`
memory_gb: ???            # as the driver reports it; GB are 1e9 bytes
memory_gb_per_s: ???
tflops: ???               # dense bf16
narrowest_float: bf16     # that it can multiply: bf16, fp8 or fp4
host_gb_per_s: 32         # one way, for swap
link_gb_per_s: 16         # one way, between GPUs
link_latency_s: 2.0e-5
memory_utilization: 0.9
tensor_parallel: 1
expert_parallel: false    # spread whole experts over those GPUs, in place of splitting each
