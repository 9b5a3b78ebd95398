_target_: research.policies.VLLM
max_batch_size: ${pick:${hardware.name},{a100:256,rtx4090:256,local:256},1024}
token_budget: ${pick:${hardware.name},{a100:2048,rtx4090:2048,local:2048},8192}
chunk_prefill: true
preemption: recompute
plan_ahead: true          # vLLM's asynchronous scheduling
