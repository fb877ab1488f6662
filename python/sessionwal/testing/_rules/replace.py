"""Swapping a log for another in one step."""

import asyncio
from contextlib import suppress
from typing import Any

from sessionwal import (
    SessionAlreadyOwnedError,
    SessionPersistenceNotFoundError,
    SessionSequenceError,
    new_header,
)

from .._expect import expect, raises, same
from .._rig import Rig, event, events, long_log, read


async def swaps_the_log_and_keeps_the_header(rig: Rig) -> None:
    header = new_header("s", isSeeded=True, cwd="/srv")
    async with await rig.store.create(header, inherited_event_count=1) as log:
        await log.append(events(0, 5))
    for count in 2, 9:
        new = events(0, count, "new")
        same(await rig.store.replace("s", new, revision=await _revision(rig)), True)
        same((await rig.other.stat("s")).event_count, count)
        async with await rig.other.open("s", "write") as log:
            same([log.header, log.inherited_event_count, log.next_seq], [header, 1, count])
            await log.append(events(count, count + 1))
        same(await read(rig.store, "s"), new + events(count, count + 1))


async def can_leave_an_empty_log(rig: Rig) -> None:
    await rig.stored("s", 3)
    same(await rig.store.replace("s", [], revision=await _revision(rig)), True)
    same(await read(rig.other, "s"), [])


async def leaves_no_more_events_inherited_than_there_are(rig: Rig) -> None:
    await rig.stored("parent", 3)
    await (await rig.store.fork("parent", new_header("s"))).close()
    await rig.store.replace("s", events(0, 1), revision=await _revision(rig))
    async with await rig.other.open("s", "write") as log:
        await log.append(events(1, 5))
    same((await rig.store.open("s", "read")).inherited_event_count, 1, "inherited_event_count")


async def always_changes_the_revision(rig: Rig) -> None:
    await rig.stored("s", 3)
    before = await _revision(rig)
    same(await rig.store.replace("s", events(0, 3), revision=before), True)
    expect(await _revision(rig) != before, "the revision is as it was")
    same(await rig.store.replace("s", [], revision=before), False)


async def is_false_if_the_revision_has_moved_on(rig: Rig) -> None:
    await rig.stored("s", 2)
    await rig.stored("twin", 3)
    stale = await _revision(rig)
    async with await rig.other.open("s", "write") as log:
        await log.append(events(2, 3))
    current = await _revision(rig)
    for revision in stale, (await rig.store.stat("twin")).revision, "", "no revision":
        same(await rig.store.replace("s", events(0, 1, "new"), revision=revision), False)
    same([await _revision(rig), await read(rig.other, "s")], [current, events(0, 3)])
    await rig.other.open("s", "write")


async def does_not_bring_a_deleted_session_back(rig: Rig) -> None:
    await rig.stored("s", 2)
    revision = await _revision(rig)
    await rig.other.delete("s")
    same(await rig.store.replace("s", events(0, 1), revision=revision), False)
    same(await rig.other.stat("s"), None)


async def has_exactly_one_winner_in_a_race(rig: Rig) -> None:
    await rig.stored("s", 2)
    revision = await _revision(rig)
    racers = [
        store.replace("s", events(0, 3, str(racer)), revision=revision, wait=rig.patience)
        for racer, store in enumerate([rig.store, rig.other] * 2)
    ]
    outcomes = await asyncio.gather(*racers)
    same(sorted(outcomes), [False, False, False, True])
    same(await read(rig.other, "s"), events(0, 3, str(outcomes.index(True))))


async def is_refused_while_there_is_a_writer_and_can_wait(rig: Rig) -> None:
    log = await rig.writer("s", 2)
    await log.flush()
    revision = await _revision(rig)
    for store in rig.store, rig.other:
        with raises(SessionAlreadyOwnedError, session_id="s"):
            await store.replace("s", [], revision=revision)
    new = events(0, 1, "new")
    waiting = asyncio.create_task(rig.other.replace("s", new, revision=revision, wait=rig.patience))
    await asyncio.sleep(0.03)
    new.clear()
    same((await log.read()).events, events(0, 2))
    await log.close()
    same([await waiting, await read(rig.store, "s")], [True, events(0, 1, "new")])


async def spares_what_was_appended_while_it_waited(rig: Rig) -> None:
    log = await rig.writer("s", 2)
    await log.flush()
    replacing = rig.other.replace("s", [], revision=await _revision(rig), wait=rig.patience)
    waiting = asyncio.create_task(replacing)
    await asyncio.sleep(0.03)
    await log.append(events(2, 3))
    await log.close()
    same([await waiting, await read(rig.store, "s")], [False, events(0, 3)])


async def checks_its_events_as_append_does(rig: Rig) -> None:
    await rig.stored("s", 3)
    revision = await _revision(rig)
    with raises(SessionSequenceError, session_id="s", expected=0):
        await rig.store.replace("s", events(1, 3), revision=revision)
    with raises(TypeError, "events[1].data"):
        await rig.store.replace("s", [event(0, 0), event(1, b"")], revision=revision)
    same([await _revision(rig), await read(rig.other, "s")], [revision, events(0, 3)])


async def ends_readers_of_the_old_log(rig: Rig) -> None:
    await rig.stored("s", 3)
    for new in events(0, 2), events(0, 2, "other"), events(0, 6, "third"):
        readers = [await store.open("s", "read") for store in (rig.store, rig.other)]
        for reader in readers:
            await reader.read()
        await rig.store.replace("s", new, revision=await _revision(rig))
        for reader in readers:
            for offset in 0, 3:
                with raises(SessionPersistenceNotFoundError, session_id="s"):
                    await reader.read(offset)


async def never_shows_a_gap_or_a_mixture(rig: Rig) -> None:
    await rig.stored("s", 4)
    logs = [events(0, 4), events(0, 2, "short"), events(0, 7, "long")]

    async def swap() -> None:
        for new in logs * 4:
            same(await rig.store.replace("s", new, revision=await _revision(rig)), True)

    swapping = asyncio.create_task(swap())
    while not swapping.done():
        same(len(await rig.other.list()), 1, "the number of sessions")
        async with await rig.other.open("s", "read") as log:
            with suppress(SessionPersistenceNotFoundError):  # Replaced since it was opened.
                expect((await log.read()).events in logs, "a read gave none of the logs")
        await asyncio.sleep(0)
    await swapping


async def never_leaks_into_an_iteration_of_the_old_log(rig: Rig) -> None:
    old = long_log("old")
    async with await rig.writer("s") as log:
        await log.append(old)
    stream = (await rig.other.open("s", "read")).events()
    found = [await anext(stream)]
    await rig.store.replace("s", long_log("new"), revision=await _revision(rig))
    with suppress(SessionPersistenceNotFoundError):
        async for each in stream:
            found.append(each)
        same(len(found), len(old), "the number of events")
    same(found, old[: len(found)])


async def _revision(rig: Rig) -> Any:
    return (await rig.store.stat("s")).revision
