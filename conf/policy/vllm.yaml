_target_: research.policies.VLLM
max_batch_size: ${pick:${hardware.name},{a100:256,rtx4090:256,local:256},${default:VLLM.max_batch_size}}
token_budget: ${pick:${hardware.name},{a100:2048,rtx4090:2048,local:2048},${default:VLLM.token_budget}}
chunk_prefill: ${default:VLLM.chunk_prefill}
preemption: ${default:VLLM.preemption}
# Null leaves each of these as the class has it.
plan_ahead: null          # vLLM's asynchronous scheduling
order: null               # fcfs or priority
long_prefill_token_threshold: null
