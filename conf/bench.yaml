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
  trace: null             # of the simulator suite: the Azure conversation trace
  aisimulate: null        # NVIDIA AISimulate's command, from an environment of its own
  baseline: null          # of the host suite: the folder of another checkout, to time beside this one
