# The device that the engine runs on.
name: local
profile: null             # from `calibrate`; without one, policies get estimates from a quick probe
