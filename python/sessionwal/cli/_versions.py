"""One state of one session, and how to compare it with another store's and write it there."""

import marshal
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from sessionwal import (
    SessionEvent,
    SessionHandle,
    SessionHeader,
    SessionPersistence,
    SessionPersistenceCorruptionError,
    SessionPersistenceNotFoundError,
    SessionSnapshot,
)

from ._report import Failure

_BATCH_BYTES = 1 << 20
_EVENTS_PER_PROGRESS = 256


def exact(value: Any) -> bytes:
    """Equal only for equal values of equal types, with keys in one order, unlike `==`."""
    return marshal.dumps(value, 2)  # Later versions record which objects are shared.


@dataclass(frozen=True, slots=True)
class Version:
    """The events that `log` had at `snapshot`, as a session with this header."""

    log: SessionHandle
    header: SessionHeader
    inherited: int
    snapshot: SessionSnapshot
    progress: Callable[[float], None] = lambda fraction: None

    @property
    def event_count(self) -> int:
        return self.snapshot.event_count

    @property
    def id(self) -> str:
        return self.header["id"]

    async def batches(self, offset: int) -> AsyncGenerator[tuple[list[SessionEvent], int], None]:
        """The events from `offset` on, and about how many bytes each batch has."""
        batch: list[SessionEvent] = []
        size_bytes = 0
        async with aclosing(self.log.events(offset)) as events:
            for seq in range(offset, self.event_count):
                event = await anext(events, None)
                if event is None:
                    raise Failure(f"session {self.id!r} lost events while it was being copied")
                batch.append(event)
                size_bytes += len(exact(event))
                if size_bytes >= _BATCH_BYTES or seq + 1 == self.event_count:
                    yield batch, size_bytes
                    batch, size_bytes = [], 0
                    self.progress(seq / self.event_count)


class Standing(Enum):
    """Of a store's session, against a version of it."""

    ABSENT = auto()
    BEHIND = auto()
    SAME = auto()
    AHEAD = auto()
    DIFFERENT = auto()
    DAMAGED = auto()


class Held(NamedTuple):
    standing: Standing
    snapshot: SessionSnapshot | None = None
    inherited: int = 0


async def compare(store: SessionPersistence, version: Version, *, reread: bool = False) -> Held:
    """Equal digests save reading the events, unless `reread` is set."""
    try:
        snapshot = await store.stat(version.id)
    except SessionPersistenceCorruptionError:
        return Held(Standing.DAMAGED)
    if snapshot is None:
        return Held(Standing.ABSENT)
    async with await store.open(version.id, "read") as log:
        standing = await _standing(log, snapshot, version, reread)
        return Held(standing, snapshot, log.inherited_event_count)


async def _standing(
    log: SessionHandle, held: SessionSnapshot, version: Version, reread: bool
) -> Standing:
    if exact(log.header) != exact(version.header):
        return Standing.DIFFERENT
    wanted = version.snapshot
    if reread or (held.event_count, held.digest) != (wanted.event_count, wanted.digest):
        mismatch = await _mismatch(log, version, min(held.event_count, wanted.event_count))
        if mismatch is not None:
            return mismatch
    if held.event_count > wanted.event_count:
        return Standing.AHEAD
    if log.inherited_event_count != version.inherited:
        return Standing.DIFFERENT
    if held.event_count == wanted.event_count:
        return Standing.SAME
    # A prefix of a later date is no earlier state of the version: it was cut back since.
    return Standing.DIFFERENT if held.updated_at > wanted.updated_at else Standing.BEHIND


async def _mismatch(log: SessionHandle, version: Version, event_count: int) -> Standing | None:
    async with aclosing(log.events()) as ours, aclosing(version.log.events()) as theirs:
        for seq in range(event_count):
            wanted = await anext(theirs, None)
            try:
                if exact(await anext(ours, None)) != exact(wanted):
                    return Standing.DIFFERENT
            except SessionPersistenceCorruptionError:
                return Standing.DAMAGED
            if seq % _EVENTS_PER_PROGRESS == 0:
                version.progress(seq / version.event_count)
    return None


async def extend(store: SessionPersistence, version: Version, held: SessionSnapshot | None) -> None:
    """Add what the store lacks, durably. `held` is a prefix of the version, if anything."""
    if held is None:
        log = await store.create(
            version.header, inherited_event_count=version.inherited, dated_as=version.snapshot
        )
    else:
        log = await store.open(version.id, "write", dated_as=version.snapshot)
    try:
        async with log:
            if held is not None and await revision_of(store, version.id) != held.revision:
                raise changed(version.id)
            async with aclosing(version.batches(log.next_seq)) as batches:
                async for batch, _ in batches:
                    await log.append(batch)
            await log.flush()
    except (SessionPersistenceNotFoundError, SessionPersistenceCorruptionError):
        if held is None:  # No later run could complete the fragment.
            await store.delete(version.id)
        raise


async def revision_of(store: SessionPersistence, session_id: str) -> str | None:
    """`None` for a session that is absent, or too damaged to have one."""
    try:
        snapshot = await store.stat(session_id)
    except SessionPersistenceCorruptionError:
        return None
    return None if snapshot is None else snapshot.revision


def changed(session_id: str) -> Failure:
    return Failure(f"session {session_id!r} was changed in DEST while it was being copied")
