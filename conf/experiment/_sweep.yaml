# @package _global_
# Every experiment is a sweep, with or without -m.
# experiments/config/claims.py describes the `experiment` keys.
hydra:
  mode: MULTIRUN
