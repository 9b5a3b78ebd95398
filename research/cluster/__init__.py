"""Replicas behind a router, and the settings that both backends share."""
