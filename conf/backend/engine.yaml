# @package _global_
defaults:
  - override /model: smollm2_135m
  - override /hardware: local

backend:
  name: engine
  device: auto              # CUDA when present, otherwise the CPU; or cpu, cuda, cuda:N
  dtype: auto               # float32 on a CPU and 16 bits on a GPU; or float32, bfloat16, float16
  kernels: auto             # simd on a CPU and triton on a GPU; or reference, which is plain PyTorch
  threads: null
  narrow_weights: true      # simd: store weights in 16 bits where that loses nothing
  cuda_graphs: true
  cudnn: true               # triton: give long prompts' attention to cuDNN, where it is the faster
  memory_utilization: 0.9   # of a GPU's memory
