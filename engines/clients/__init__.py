"""Plays a workload against our engine, or against someone else's server."""
