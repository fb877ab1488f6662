"""From an argument to a store. The library makes one anywhere; a command must not, for a typo."""

import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from sessionwal import (
    SessionPersistence,
    SessionPersistenceNotFoundError,
    SessionSnapshot,
    maintenance,
)

from . import _terminal
from ._report import Failure, Report

# Also a misspelt URL, and libpq's other form: neither may become the name of a folder.
_LIKE_A_URL = re.compile(r"\s*([\w+.-]+://|postgres[\w+]*:/)|.*(:.*@|password\s*=)", re.IGNORECASE)

# All that the command knows of a store's files.
_SESSIONS = "sessions"
_OWN_FILES = ("format", "locks")
_SEGMENTS = f"{_SESSIONS}/*/*.seg"
# A fresh volume has the first name, and a store that was killed as it began has the others.
_IN_A_VACANT_FOLDER = {"lost+found", "locks", "journals", "trash"}


def is_url(location: str) -> bool:
    if location.lower().startswith(("postgresql://", "postgres://")):
        return True
    if _is_no_path(location):
        raise Failure("a store is a folder, or a URL that begins with postgresql://")
    return False


def path_of(argument: str, name: str) -> Path:
    if not argument or _is_no_path(argument):
        raise Failure(f"{name} must be a path, not {'a URL' if argument else 'empty'}")
    return Path(argument)


def _is_no_path(argument: str) -> bool:
    return bool(_LIKE_A_URL.match(argument)) and not os.path.exists(argument)


def is_store(folder: Path) -> bool:
    # Many folders have a `sessions` in them, the harness's home for one.
    if not (folder / _SESSIONS).is_dir():
        return False
    has_own_file = any((folder / name).is_file() for name in _OWN_FILES)
    return has_own_file or any(folder.glob(_SEGMENTS))


def existing(location: str) -> SessionPersistence:
    if not is_url(location):
        folder = path_of(location, "a store")
        if not folder.exists():
            raise Failure(f"there is no store at {location!r}")
        if not is_store(folder):
            raise Failure(f"{location!r} is not a sessionwal store")
    return SessionPersistence(location)


def existing_files(location: str, command: str) -> SessionPersistence:
    if is_url(location):
        raise Failure(f"{command} works on the files of a store, and does not apply to PostgreSQL")
    return existing(location)


@asynccontextmanager
async def destination(location: str) -> AsyncIterator[SessionPersistence]:
    """A store to write into. A new one needs an empty folder, or a free name in an existing one."""
    is_new = not is_url(location) and not is_store(path_of(location, "a store"))
    if is_new:
        _check_vacant(location)
    async with SessionPersistence(location) as store:
        yield store
    if is_new and is_store(Path(location)):
        _terminal.note(f"made a new store at {location!r}")


def check_distinct(source: str, dest: str) -> None:
    are_paths = not is_url(source) and not is_url(dest)
    if source == dest or (are_paths and os.path.realpath(source) == os.path.realpath(dest)):
        raise Failure("the source and the destination are the same store")


async def chosen(
    report: Report, store: SessionPersistence, session_ids: Sequence[str]
) -> list[SessionSnapshot]:
    """These sessions, or else all, oldest first. One that cannot be read is reported."""
    if not session_ids:
        return (await store.list(on_error=report.unlisted))[::-1]
    snapshots = []
    for session_id in dict.fromkeys(session_ids):
        with report.carrying_on(id=session_id):
            snapshots.append(await snapshot_of(store, session_id))
    return snapshots


async def snapshot_of(store: SessionPersistence, session_id: str) -> SessionSnapshot:
    snapshot = await store.stat(session_id)
    if snapshot is None:
        raise absent(session_id)
    return snapshot


async def nameless_folders(store: SessionPersistence) -> dict[str, maintenance.SessionFolder]:
    """The sessions whose id damage has destroyed, by the name that stands in for it."""
    if store.stats()["backend"] == "postgres":
        return {}
    return {folder.name: folder for folder in await maintenance.folders(store) if folder.id is None}


def absent(session_id: str) -> SessionPersistenceNotFoundError:
    return SessionPersistenceNotFoundError(f"session {session_id!r} does not exist", session_id)


def _check_vacant(location: str) -> None:
    folder = Path(location)
    if not folder.exists():
        if not folder.parent.is_dir():
            raise Failure(f"cannot make a store in {str(folder.parent)!r}, which is no folder")
    elif not folder.is_dir() or {*os.listdir(folder)} - _IN_A_VACANT_FOLDER:
        raise Failure(f"{location!r} is neither a sessionwal store nor an empty folder")
