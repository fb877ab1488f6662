"""What the tests need from the machine. A missing need skips a test, but fails it in CI."""

import os
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]


def require(available, reason):
    """Skip unless `available`. Under `.ci/run`, which provides everything, fail instead."""
    if not available:
        stop = pytest.fail if os.environ.get("SESSIONWAL_NO_SKIPS") else pytest.skip
        stop(reason)


def harness_logs():
    """The folder of logs that DeepSeek Harness wrote, which is not part of this repository."""
    folder = os.environ.get("SESSIONWAL_HARNESS_LOGS")
    if not folder:
        pytest.skip("set SESSIONWAL_HARNESS_LOGS to a folder of DeepSeek Harness logs")
    return Path(folder)
