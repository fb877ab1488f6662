"""The store and its handles with blocking methods. Values and errors are those of `sessionwal`."""

from ._handle import SessionHandle
from ._store import SessionPersistence

__all__ = ["SessionHandle", "SessionPersistence"]
