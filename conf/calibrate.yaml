defaults:
  - config
  - _self_
  - override backend: engine

calibrate:                # with none of the first three, it measures the engine on this machine
  tables: null            # a folder of one GPU's operator timings, in AIConfigurator's or LLMServingSim's layout
  runs: []                # measured runs to correct the profile to, as for `validate.runs`
  published: null         # the folder of both sources: rebuilds every shipped profile
  fit: [kernel_scale, step_s, frontend_s]   # the constants that `runs` may change; docs/accuracy.md has the others
  max_factor: null        # by which `runs` may change step times; null is 1.4, or more for an unmeasured GPU or a CPU
  seconds: 90             # spent timing the engine
