"""The difference between two byte strings, found with `bytes`' own searches."""

from collections.abc import Sequence
from typing import Any

from sessionwal import Binary

Edit = Sequence[Any]
"""`[start, stop, data]`: `data` takes the place of `old[start:stop]`."""

_ANCHOR_BYTES = 256
"""Longer than the envelope that all of a list's messages share, which would match anywhere."""
_EDITS_MAX = 32


def edits_between(old: bytes, new: bytes) -> list[Edit]:
    """Edits, in order, that turn `old` into `new`. Few if little has changed, but not minimal."""
    edits: list[Edit] = []
    view = memoryview(old)
    old_at = new_at = 0
    while True:
        same = _common_length(view[old_at:], new, new_at)
        old_at, new_at = old_at + same, new_at + same
        if old_at == len(old) and new_at == len(new):
            return edits
        match = _next_match(old, old_at, new, new_at) if len(edits) < _EDITS_MAX else None
        old_next, new_next = match or (len(old), len(new))
        edits.append([old_at, old_next, Binary(new[new_at:new_next])])
        old_at, new_at = old_next, new_next


def apply(edits: Sequence[Edit], buffer: bytearray) -> None:
    """In place, so that appending to a long value costs only what is appended."""
    for start, stop, data in reversed(edits):
        buffer[start:stop] = data


def added_bytes(edits: Sequence[Edit]) -> int:
    return sum([len(edit[2]) for edit in edits])


def _common_length(old: memoryview, new: bytes, new_at: int) -> int:
    if new.startswith(old, new_at):
        return len(old)
    same, differs = 0, len(old)
    probe = min(8, differs - 1)  # Most changes begin with the length in a value's first bytes.
    while differs - same > 1:
        if new.startswith(old[same:probe], new_at + same):
            same = probe
        else:
            differs = probe
        probe = (same + differs) // 2
    return same


def _next_match(old: bytes, old_at: int, new: bytes, new_at: int) -> tuple[int, int] | None:
    """Where the two agree again, by looking for ever later pieces of `old` in `new`."""
    skip = 16
    while (start := old_at + skip) + _ANCHOR_BYTES <= len(old):
        found = new.find(old[start : start + _ANCHOR_BYTES], new_at)
        if found >= 0:
            return start, found
        skip *= 3
    return None
