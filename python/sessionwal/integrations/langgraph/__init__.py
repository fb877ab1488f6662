"""A checkpoint saver for LangGraph. Needs the extra `langgraph`."""

from ._saver import CheckpointSaver

__all__ = ["CheckpointSaver"]
