"""One run of `copy`: which sessions, in which order, and when DEST's version may be given up."""

from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from sessionwal import (
    SessionHandle,
    SessionHeader,
    SessionPersistence,
    SessionPersistenceCorruptionError,
    SessionPersistenceNotFoundError,
    SessionSnapshot,
)

from . import _progress, _swapping, _terminal
from ._report import Failure, Report, ignore
from ._versions import Held, Standing, Version, compare, exact, extend

_ROUNDS = 3


class Backup:
    def __init__(
        self,
        report: Report,
        source: SessionPersistence,
        dest: SessionPersistence,
        *,
        overwrite: bool,
        reread: bool,
    ) -> None:
        self._report = report
        self._source, self._dest = source, dest
        self._overwrite, self._reread = overwrite, reread
        self._written: set[str] = set()
        """Sessions whose version in DEST is this run's, and so needs no sparing."""

    async def run(self, delete: bool, show: Callable[[float], None]) -> None:
        listed = await self._source.list(on_error=self._report.unlisted)
        if delete and not listed:
            raise Failure("SOURCE has no sessions, so --delete would empty DEST")
        await self._finish_stages()
        pending = {snapshot.header["id"] for snapshot in listed}
        wanted = pending | set(filter(None, map(_swapping.staged_id, listed)))
        for _ in range(_ROUNDS):
            pending = await self._round(pending, show) if pending else pending
        for session_id in sorted(pending):
            self._report.fail(f"session {session_id!r} keeps being replaced", id=session_id)
        # A session that is too damaged to list is one that `--delete` may have failed to erase.
        for snapshot in await self._dest.list(on_error=self._report.unlisted if delete else ignore):
            if snapshot.header["id"] not in wanted and _swapping.staged_id(snapshot) is None:
                with self._report.carrying_on(id=snapshot.header["id"]):
                    await self._only_in_dest(snapshot, delete)

    async def _finish_stages(self) -> None:
        for snapshot in await self._dest.list(on_error=ignore):
            if (session_id := _swapping.staged_id(snapshot)) is not None:
                with self._report.carrying_on(id=session_id):
                    await _swapping.finish(self._dest, snapshot.header["id"])

    async def _round(self, session_ids: set[str], show: Callable[[float], None]) -> set[str]:
        """Copy each as it stood at one moment, oldest first. Gives those replaced meanwhile.

        A handle opened before that moment reads that log, or fails. Later events wait for the
        next run.
        """
        async with AsyncExitStack() as stack:
            logs = await self._open_all(session_ids, stack)
            listed = await self._source.list(on_error=ignore)
            snapshots = [s for s in listed if s.header["id"] in logs]
            again = logs.keys() - {snapshot.header["id"] for snapshot in snapshots}
            versions = _versions(snapshots[::-1], logs)
            for version, progress in _progress.shares(versions, lambda v: v.event_count, show):
                with self._report.carrying_on(id=version.id):
                    if not await self._copy_if_unreplaced(replace(version, progress=progress)):
                        again.add(version.log.id)
        return again

    async def _open_all(
        self, session_ids: set[str], stack: AsyncExitStack
    ) -> dict[str, SessionHandle]:
        logs = {}
        for session_id in session_ids:
            with self._report.carrying_on(id=session_id), suppress(SessionPersistenceNotFoundError):
                log = await self._source.open(session_id, "read")
                logs[session_id] = await stack.enter_async_context(log)
        return logs

    async def _copy_if_unreplaced(self, version: Version) -> bool:
        try:
            await version.log.read(0, 0)
            status, added = await self._copy(version)
            # A replacement that came just now may be shorter, which no later run would copy.
            await version.log.read(0, 0)
        except SessionPersistenceNotFoundError:
            return False
        record = {"id": version.id, "status": status, "event_count": version.event_count}
        cells = {} if status == "unchanged" else {"EVENTS": version.event_count, "ADDED": added}
        self._report.row(record | {"added_count": added}, **cells)
        return True

    async def _copy(self, version: Version) -> tuple[str, int]:
        held = await compare(self._dest, version, reread=self._reread)
        if held.standing is Standing.SAME:
            return "unchanged", 0
        is_prefix = held.standing in (Standing.ABSENT, Standing.BEHIND)
        if not is_prefix:
            await self._check_may_overwrite(version, held)
        self._written.add(version.id)
        if not is_prefix:
            await _swapping.swap(self._dest, version, held)
            return "rewritten", version.event_count
        await extend(self._dest, version, held.snapshot)
        if held.snapshot is None:
            return "copied", version.event_count
        return "extended", version.event_count - held.snapshot.event_count

    async def _check_may_overwrite(self, version: Version, held: Held) -> None:
        """By default only a later version may: an old backup must not undo a live store."""
        if self._overwrite or version.id in self._written:
            return
        if held.snapshot is None or held.standing is Standing.DAMAGED:
            reason = "is damaged in DEST"
        elif held.standing is Standing.AHEAD:
            extra = held.snapshot.event_count - version.event_count
            reason = f"goes on for {_terminal.counted(extra, 'event')} more in DEST"
        elif held.snapshot.updated_at >= version.snapshot.updated_at:
            reason = "differs in DEST, and was updated there no earlier"
        elif await self._dest_records_a_later_time(version, held.snapshot):
            reason = "differs in DEST, where it was created later or ends in a later event"
        else:
            return
        raise Failure(f"session {version.id!r} {reason}; --overwrite puts SOURCE's in its place")

    async def _dest_records_a_later_time(self, version: Version, held: SessionSnapshot) -> bool:
        """SOURCE's may be an old log just imported or salvaged, with a fresh `updated_at`."""
        async with await self._dest.open(version.id, "read") as log:
            in_dest = await _latest_time(log, held.header, held.event_count)
        return in_dest > await _latest_time(version.log, version.header, version.event_count)

    async def _only_in_dest(self, snapshot: SessionSnapshot, delete: bool) -> None:
        session_id = snapshot.header["id"]
        try:
            if await self._source.stat(session_id) is not None:
                return
        except SessionPersistenceCorruptionError:
            return  # Reported when it was listed. Its backup is what it needs.
        record = {"id": session_id, "event_count": snapshot.event_count, "added_count": 0}
        if delete:
            await self._dest.delete(session_id)
            self._report.row(record | {"status": "deleted"}, EVENTS=snapshot.event_count, ADDED=0)
        else:
            self._report.row(record | {"status": "kept"})


def _versions(snapshots: list[SessionSnapshot], logs: dict[str, SessionHandle]) -> list[Version]:
    """SOURCE may be a backup whose last run was killed. Its stage may then be the whole session."""
    versions: dict[str, Version] = {}
    staged = []
    for snapshot in snapshots:
        log = logs[snapshot.header["id"]]
        if _swapping.staged_id(snapshot) is not None:
            staged.append(_swapping.staged_version(log, snapshot))
        else:
            versions[log.id] = Version(log, log.header, log.inherited_event_count, snapshot)
    for stage in filter(None, staged):
        own = versions.get(stage.id)
        if own is None or (
            exact(own.header) == exact(stage.header) and own.event_count < stage.event_count
        ):
            versions[stage.id] = stage
    return list(versions.values())


async def _latest_time(log: SessionHandle, header: SessionHeader, event_count: int) -> float:
    """Of a session's creation and of its last event, as the session itself records them."""
    last = (await log.read(event_count - 1, 1)).events if event_count else []
    times = [event["time"] for event in last if isinstance(event.get("time"), int | float)]
    return max([header["createdAt"], *times])
