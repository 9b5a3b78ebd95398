"""These tests run in an environment of their own, which `make vllm` builds."""

import logging

import pytest


@pytest.fixture
def log(caplog, monkeypatch):
    """Returns what the plug-in has logged at warning level or above."""
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return lambda: [
        record.getMessage()
        for record in caplog.records
        if record.name == "vllm.headway" and record.levelno >= logging.WARNING
    ]
