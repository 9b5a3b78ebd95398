"""Runs a planned step on a device: its batch, KV tensors, sampling and drafts."""
