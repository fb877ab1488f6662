"""The commands that free space: rm, prune and compact."""

import asyncio
import functools
import time

import click

from sessionwal import (
    SessionAlreadyOwnedError,
    SessionPersistence,
    SessionPersistenceCorruptionError,
    SessionPersistenceNotFoundError,
    SessionSnapshot,
    maintenance,
)
from sessionwal.maintenance import SessionFolder

from . import _progress, _quantities, _stores, _swapping, _terminal
from ._report import Failure, Report, ignore, reporting, snapshot_cells, snapshot_record

_dry_run_option = click.option(
    "--dry-run", is_flag=True, help="Say what would be deleted, and delete nothing."
)


@click.command()
@click.argument("location", metavar="STORE")
@click.argument("session_ids", metavar="ID...", nargs=-1, required=True)
@click.option(
    "--wait",
    type=_quantities.duration,
    default="0s",
    metavar="DURATION",
    help="How long to wait for a session's writer to leave, like 10s.",
)
@_dry_run_option
@reporting
async def rm(
    report: Report, location: str, session_ids: tuple[str, ...], wait: float, dry_run: bool
) -> None:
    """Erase sessions, even damaged ones.

    One whose id is destroyed goes by the name that `verify` shows.
    """
    async with _stores.existing(location) as store:
        in_use = await _in_use(store) if dry_run and not wait else set()
        nameless = functools.cache(lambda: asyncio.create_task(_stores.nameless_folders(store)))
        for session_id in dict.fromkeys(session_ids):
            with report.carrying_on(id=session_id):
                if session_id in in_use:
                    raise Failure(f"session {session_id!r} already has a writer")
                existed, snapshot = await _remove(store, session_id, wait, dry_run)
                if not existed and (folder := (await nameless()).get(session_id)):
                    existed = dry_run or await _remove_folder(store, folder, wait)
                if not existed:
                    raise _stores.absent(session_id)
                _print_deleted(report, session_id, snapshot, dry_run)


async def _in_use(store: SessionPersistence) -> set[str]:
    """Asks without taking a claim, which could turn a session's next writer away."""
    listed = await store.list(on_error=ignore)
    free = await store.prune(older_than=0, max_bytes=0, dry_run=True, on_error=ignore)
    return {s.header["id"] for s in listed} - {s.header["id"] for s in free}


async def _remove(
    store: SessionPersistence, session_id: str, wait: float, dry_run: bool
) -> tuple[bool, SessionSnapshot | None]:
    """Gives whether there was anything to erase, and the session's snapshot if it had one."""
    exists, snapshot = await _look_up(store, session_id)
    # In files, deleting an absent session finishes a delete that was killed. In a database that
    # was named by mistake, it would make tables.
    if not dry_run and (exists or store.stats()["backend"] != "postgres"):
        exists = await store.delete(session_id, wait=wait)
    # A killed `copy` may have left the session's events in a stage, and would bring them back.
    stage = _swapping.stage_id(session_id)
    is_staged, _ = await _look_up(store, stage)
    if is_staged and not dry_run:
        await store.delete(stage, wait=wait)
    return exists or is_staged, snapshot


async def _remove_folder(store: SessionPersistence, folder: SessionFolder, wait: float) -> bool:
    await store.delete(_swapping.stage_id_for_folder(folder.name), wait=wait)
    return await maintenance.erase(store, folder, wait=wait)


def _print_deleted(
    report: Report, session_id: str, snapshot: SessionSnapshot | None, dry_run: bool
) -> None:
    status = {"status": _deleted(dry_run)}
    if snapshot is None:
        report.row({"id": session_id} | status, UPDATED="?", EVENTS="?", SIZE="?")
    else:
        report.row(snapshot_record(snapshot) | status, **snapshot_cells(snapshot))


async def _look_up(
    store: SessionPersistence, session_id: str
) -> tuple[bool, SessionSnapshot | None]:
    """Whether the session exists, and its snapshot unless it is too damaged to have one."""
    try:
        snapshot = await store.stat(session_id)
    except SessionPersistenceCorruptionError:
        return True, None
    return snapshot is not None, snapshot


@click.command()
@click.argument("location", metavar="STORE")
@click.option(
    "--older-than",
    type=_quantities.duration,
    metavar="DURATION",
    help="Delete sessions that were last updated longer ago, like 30d.",
)
@click.option(
    "--max-size",
    "--max-bytes",
    "max_bytes",
    type=_quantities.size,
    metavar="SIZE",
    help="Delete the oldest sessions until the rest fit in this, like 10GB.",
)
@_dry_run_option
@reporting
async def prune(
    report: Report, location: str, older_than: float | None, max_bytes: int | None, dry_run: bool
) -> None:
    """Erase the least recently updated sessions.

    A session that has a writer is left alone, and so is a damaged one.
    """
    if older_than is None and max_bytes is None:
        raise click.UsageError("Give --older-than, --max-size or both")
    async with _stores.existing(location) as store:
        pruned = await store.prune(
            older_than=older_than, max_bytes=max_bytes, dry_run=dry_run, on_error=report.unlisted
        )
    for snapshot in pruned:
        _print_deleted(report, snapshot.header["id"], snapshot, dry_run)
    sessions = _terminal.counted(len(pruned), "session")
    total = _terminal.size(sum(snapshot.size_bytes for snapshot in pruned))
    report.say(f"{_deleted(dry_run).capitalize()} {sessions}, {total}")


def _deleted(dry_run: bool) -> str:
    return "would delete" if dry_run else "deleted"


@click.command()
@click.argument("location", metavar="STORE")
@click.argument("session_ids", metavar="[ID...]", nargs=-1)
@click.option(
    "--older-than",
    type=_quantities.duration,
    metavar="DURATION",
    help="Only sessions that were last updated longer ago, like 1h.",
)
@reporting
async def compact(
    report: Report, location: str, session_ids: tuple[str, ...], older_than: float | None
) -> None:
    """Rewrite idle sessions in less space.

    Each is swapped atomically. A session that has a writer is left alone.
    """
    async with _stores.existing_files(location, "compact") as store:
        snapshots = await _stores.chosen(report, store, session_ids)
        if older_than is not None:
            newest_ms = (time.time() - older_than) * 1000
            snapshots = [snapshot for snapshot in snapshots if snapshot.updated_at <= newest_ms]
        saved_bytes = 0
        with _progress.bar("Compacting") as show:
            for snapshot, _ in _progress.shares(snapshots, lambda s: s.size_bytes, show):
                with report.carrying_on(id=snapshot.header["id"]):
                    saved_bytes += await _compact(report, store, snapshot)
    report.summarize()
    if saved_bytes > 0:
        report.say(f"Freed {_terminal.size(saved_bytes)}")


async def _compact(report: Report, store: SessionPersistence, before: SessionSnapshot) -> int:
    session_id, size_bytes = before.header["id"], before.size_bytes
    try:
        status = "compacted" if await maintenance.compact(store, session_id) else "unchanged"
        size_bytes = (await _stores.snapshot_of(store, session_id)).size_bytes
    except SessionAlreadyOwnedError:
        status = "in use"
    except SessionPersistenceNotFoundError:
        return 0  # Deleted since it was listed.
    sizes = {"size_bytes_before": before.size_bytes, "size_bytes": size_bytes}
    cells = {"BEFORE": _terminal.size(before.size_bytes), "AFTER": _terminal.size(size_bytes)}
    report.row(
        {"id": session_id, "status": status} | sizes, **({} if status == "unchanged" else cells)
    )
    return before.size_bytes - size_bytes
