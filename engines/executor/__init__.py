"""Runs a planned step on a device: its KV tensors, sampling and drafts."""
