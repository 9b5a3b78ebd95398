defaults:
  - config
  - _self_
  - override backend: engine

bench:
  suites: [engine]        # engine, host, simulator
  repeats: 2              # rounds over all contenders; the best of each counts
  workloads:              # of the engine suite; `lengths: null` is engine_benchmark.jsonl
    benchmark: {batch: 16, lengths: null}
    long_prompts: {batch: 16, lengths: {requests: 6, prompt_tokens: 1024, output_tokens: 32}}
  llama_server: null      # a native build of llama.cpp's server...
  gguf: []                # ...and the model converted for it; each file is timed
  llama_flags: [--kv-unified, --flash-attn, "on"]
  trace: null             # of the simulator suite, on one replica: the Azure conversation trace
  policies: []            # presets to time on that trace, each beside the first, such as [fcfs,fair,mlfq,edf]
  fleet_traces: []        # on 8 replicas with the prefix router, each beside the first: Mooncake's, and the agent trace
  aisimulate: null        # NVIDIA AISimulate's command, from an environment of its own
  baseline: null          # of the simulator and host suites: the folder of another checkout, to time beside this one
  vllm_url: null          # a running vLLM server of the same model, which is then the engine suite's only peer
  vllm_workloads:         # played in place of `workloads`; each takes a synthetic workload's keys; null turns one off
    one_client: {concurrency: 1, requests: 4, prompt_tokens: 256, output_tokens: 128, length_spread: 0.2}
    clients_16: {concurrency: 16, requests: 48, prompt_tokens: 512, output_tokens: 192, length_spread: 0.2}
    clients_64: {concurrency: 64, requests: 192, prompt_tokens: 1024, output_tokens: 192, length_spread: 0.2}
    clients_256: {concurrency: 256, requests: 768, prompt_tokens: 256, output_tokens: 192, length_spread: 0.2}
    chat:                 # the lengths of workload=chat
      {rate: 16.0, requests: 320, prompt_tokens: 1020, prompt_sigma: 0.5, max_prompt_tokens: 6000,
       output_tokens: 129, output_sigma: 1.1, max_output_tokens: 1000}
    long_prompts: {concurrency: 4, requests: 16, prompt_tokens: 12000, output_tokens: 100, length_spread: 0.2}
