"""The commands, each `python -m experiments.NAME`: config to objects, run folders, reports and W&B."""
