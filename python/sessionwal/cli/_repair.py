"""The commands for damage: verify and salvage."""

from collections.abc import Callable, Sequence
from contextlib import aclosing, suppress

import click

from sessionwal import SessionPersistence, SessionPersistenceNotFoundError, maintenance
from sessionwal.maintenance import SessionFolder

from . import _progress, _salvage, _stores, _terminal
from ._findings import Inspection, listed_count, name_of
from ._report import Failure, Report, reporting

_ATTEMPTS = 5


@click.command()
@click.argument("location", metavar="STORE")
@click.argument("names", metavar="[ID...]", nargs=-1)
@reporting
async def verify(report: Report, location: str, names: tuple[str, ...]) -> None:
    """Check every frame, and change nothing.

    A torn tail is a write that never finished, and no failure. Damage is one.
    """
    async with _stores.existing_files(location, "verify") as store:
        sessions = await _named(store, names) if names else await _all(store)
        with _progress.bar("Verifying") as show:
            for session, show_part in _progress.shares(sessions, lambda _: 0, show):
                with report.carrying_on(id=name_of(session)):
                    inspection = await _inspected(store, session, show_part)
                    if inspection is not None:
                        _print(report, inspection, inspection.status)
                    elif names:
                        raise _stores.absent(name_of(session))
    report.summarize()
    if damaged := report.counts["damaged"]:
        sessions_hit = _terminal.counted(damaged, "session")
        raise Failure(f"damage in {sessions_hit}; `sessionwal salvage` writes out what is intact")


async def _inspected(
    store: SessionPersistence, session: str | SessionFolder, show: Callable[[float], None]
) -> Inspection | None:
    """`None` if the session is absent. One that is compacted or replaced meanwhile is read anew."""
    for _ in range(_ATTEMPTS):
        inspection = Inspection(store, session, show)
        with suppress(SessionPersistenceNotFoundError):
            async with aclosing(inspection.run()) as findings:
                async for _finding in findings:
                    pass
            return inspection
        if await store.stat(inspection.name) is None:
            return None
    raise Failure(f"session {inspection.name!r} keeps being rewritten, and was not checked")


@click.command()
@click.argument("location", metavar="STORE")
@click.argument("name", metavar="ID")
@click.argument("dest", metavar="DEST")
@reporting
async def salvage(report: Report, location: str, name: str, dest: str) -> None:
    """Write out all that is intact of a damaged session.

    DEST is another store, where each lost event gets a placeholder of type sessionwal/lost; or a
    new file named *.jsonl, which gets the header and the intact events. STORE is not changed.
    """
    async with _stores.existing_files(location, "salvage") as store:
        _stores.check_distinct(location, dest)
        [session] = await _named(store, [name])
        with _progress.bar("Salvaging") as show:
            inspection = Inspection(store, session, show)
            if dest.lower().endswith(".jsonl") and not _stores.is_url(dest):
                await _salvage.to_file(inspection, _stores.path_of(dest, "DEST"))
            else:
                async with _stores.destination(dest) as other:
                    await _salvage.to_store(inspection, other)
    _print(report, inspection, "salvaged")


def _print(report: Report, inspection: Inspection, status: str) -> None:
    report.row(inspection.record() | {"status": status}, EVENTS=inspection.event_count)
    for line in inspection.details():
        report.say(f"  {line}")


async def _all(store: SessionPersistence) -> list[str | SessionFolder]:
    return [*sorted(await maintenance.folders(store), key=lambda folder: folder.name)]


async def _named(store: SessionPersistence, names: Sequence[str]) -> list[str | SessionFolder]:
    """A name is an id, or else the folder that `verify` shows for a session whose id is lost."""
    unknown = [name for name in names if not await listed_count(store, name)]
    folders = await _stores.nameless_folders(store) if unknown else {}
    return [folders.get(name, name) for name in dict.fromkeys(names)]
