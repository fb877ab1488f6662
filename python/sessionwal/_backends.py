"""Chooses the engine for a location. Each is imported only when it is chosen."""

import os
from pathlib import Path
from typing import Literal, get_args

from ._engine import Engine

Backend = Literal["native", "pure"]
IoMode = Literal["auto", "uring", "pwrite"]

_POSTGRES_SCHEMES = ("postgresql://", "postgres://")


def is_postgres(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith(_POSTGRES_SCHEMES)


def make_engine(location: str | os.PathLike[str], backend: Backend, io: IoMode) -> Engine:
    for name, value, choices in ("backend", backend, Backend), ("io", io, IoMode):
        if value not in get_args(choices):
            raise ValueError(f"{name} must be one of {get_args(choices)}, not {value!r}")
    location = os.fsdecode(location)
    if is_postgres(location):
        from ._postgres import PostgresEngine

        return PostgresEngine(location)
    scheme, is_url, _ = location.partition("://")
    if is_url and "/" not in scheme:
        # Not quoted in full, and never made a folder: the rest may hold a password.
        raise ValueError(f"location must be a path or a postgresql:// URL, not a {scheme}:// URL")
    if not location or "\0" in location:
        raise ValueError("location must be a path that is not empty and has no NUL")
    root = str(Path(location).absolute())
    if backend == "pure":
        from ._pure import PureEngine

        return PureEngine(root)
    from ._native import NativeEngine

    return NativeEngine(root, io)
