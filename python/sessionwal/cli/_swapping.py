"""Putting another version in place of a session, so that a kill leaves the old or the new whole.

`replace` does that in one step, but keeps the header and takes all events in memory. Any other
version is first copied whole into a **stage**: a session of its own, whose header says what it is
for. Only then is the old one deleted. The next run finishes from the stage, without the source.
"""

import dataclasses
import hashlib
from contextlib import aclosing
from typing import Any

from sessionwal import (
    SessionAlreadyExistsError,
    SessionAlreadyOwnedError,
    SessionEvent,
    SessionHandle,
    SessionPersistence,
    SessionSnapshot,
    new_header,
)

from . import _stores
from ._versions import Held, Standing, Version, changed, compare, exact, extend, revision_of

_IN_MEMORY_BYTES_MAX = 16 << 20
_STAGE_KEY = "sessionwalCopy"
_STAGE_PREFIX = "sessionwal-copy-"


def stage_id(session_id: str) -> str:
    digest = hashlib.sha256(session_id.encode(errors="surrogatepass")).hexdigest()
    return _STAGE_PREFIX + digest[:32]


def stage_id_for_folder(name: str) -> str:
    """A folder's name ends in the same digits of the same hash."""
    return _STAGE_PREFIX + name[-32:]


def staged_id(snapshot: SessionSnapshot) -> str | None:
    """The session that this one is a stage for, if it is one."""
    match _purpose(snapshot):
        case {"header": {"id": str(target)}} if stage_id(target) == snapshot.header["id"]:
            return target
    return None


def staged_version(log: SessionHandle, stage: SessionSnapshot) -> Version | None:
    """What a stage holds, if it is complete."""
    purpose = _purpose(stage)
    if stage.event_count != purpose["eventCount"]:
        return None
    return Version(log, purpose["header"], purpose["inherited"], stage)


async def swap(store: SessionPersistence, version: Version, held: Held) -> None:
    revision = None if held.snapshot is None else held.snapshot.revision
    if revision and _replace_gives(version, held) and (events := await _load(version)) is not None:
        if not await store.replace(
            version.id, events, revision=revision, dated_as=version.snapshot
        ):
            raise changed(version.id)
        return
    purpose = {
        "header": version.header,
        "inherited": version.inherited,
        "eventCount": version.event_count,
        "replaces": revision,
    }
    header = new_header(stage_id(version.id), **{_STAGE_KEY: purpose})
    try:
        await extend(store, dataclasses.replace(version, header=header, inherited=0), None)
    except SessionAlreadyExistsError:
        raise  # Another run's stage, which may be the only whole version.
    except Exception:
        await store.delete(header["id"])
        raise
    if not await finish(store, header["id"]):
        raise changed(version.id)


async def finish(store: SessionPersistence, stage: str) -> bool:
    """Install a stage, and remove it. `False` if it is incomplete, or its session has moved on."""
    snapshot = await _stores.snapshot_of(store, stage)
    async with await store.open(stage, "read") as log:
        version = staged_version(log, snapshot)
        installed = version is not None and await _install(store, version)
    await store.delete(stage)
    return installed


async def _install(store: SessionPersistence, staged: Version) -> bool:
    if await revision_of(store, staged.id) == _purpose(staged.snapshot)["replaces"]:
        try:
            await store.delete(staged.id)
        except SessionAlreadyOwnedError:
            await store.delete(staged.log.id)  # The old version is whole, and about to move on.
            raise
    held = await compare(store, staged)
    if held.standing in (Standing.ABSENT, Standing.BEHIND):
        await extend(store, staged, held.snapshot)
        return True
    return held.standing is Standing.SAME


def _purpose(snapshot: SessionSnapshot) -> Any:
    return snapshot.header.get(_STAGE_KEY)


def _replace_gives(version: Version, held: Held) -> bool:
    return (
        held.snapshot is not None
        and held.standing is not Standing.DAMAGED
        and exact(held.snapshot.header) == exact(version.header)
        and min(held.inherited, version.event_count) == version.inherited
    )


async def _load(version: Version) -> list[SessionEvent] | None:
    """All the events, unless they are too many for memory."""
    events: list[SessionEvent] = []
    total_bytes = 0
    async with aclosing(version.batches(0)) as batches:
        async for batch, size_bytes in batches:
            total_bytes += size_bytes
            if total_bytes > _IN_MEMORY_BYTES_MAX:
                return None
            events += batch
    return events
