"""The session logs of DeepSeek Harness."""

from ._log import Log, open_log
from ._paths import find_logs
from ._vocabulary import EVENT_TYPES

__all__ = ["EVENT_TYPES", "Log", "find_logs", "open_log"]
