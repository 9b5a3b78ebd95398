defaults:
  - config
  - _self_

validate:                 # with no `runs`, backend=engine measures the workload now
  runs: []                # run folders, LLMServingSim's vLLM runs, silicon_sample.csv, or a benchmark's file or log
  repeats: 3              # of a live run
