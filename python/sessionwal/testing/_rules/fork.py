"""A new session that begins with the events of another."""

import asyncio

from sessionwal import (
    SessionAlreadyExistsError,
    SessionAlreadyOwnedError,
    SessionPersistenceNotFoundError,
    new_header,
)

from .._expect import expect, raises, same
from .._rig import Rig, events, listed, long_log, read


async def copies_the_log_and_records_the_lineage(rig: Rig) -> None:
    await rig.stored("parent", 4)
    header = new_header("child", cwd="/srv")
    given = dict(header)
    child = await rig.store.fork("parent", given)
    same(given, header, "the caller's header")
    same([child.id, child.access, child.next_seq], ["child", "write", 4])
    for log in child, await rig.other.open("child", "read"):
        expected = {**header, "isSeeded": True, "parentSession": "parent"}
        expect(log.header == expected, f"the header is {log.header}")
        same([log.inherited_event_count, (await log.read()).events], [4, events(0, 4)])


async def can_cut_at_any_event(rig: Rig) -> None:
    async with await rig.writer("parent", 2) as log:
        await log.flush()
        await log.append(events(2, 5))
    for at in range(6):
        async with await rig.other.fork("parent", new_header(f"at{at}"), at=at) as child:
            same([child.inherited_event_count, child.next_seq], [at, at])
            await child.append(events(at, at + 1, "own"))
        same(await read(rig.store, f"at{at}"), events(0, at) + events(at, at + 1, "own"))


async def takes_the_unflushed_events_of_a_parent_that_is_being_written(rig: Rig) -> None:
    parent = await rig.writer("parent", 3)
    child = await rig.store.fork("parent", new_header("child"))
    await parent.append(events(3, 5, "parent"))
    await child.append(events(3, 4, "child"))
    await rig.store.flush()
    same(await read(rig.other, "parent"), events(0, 3) + events(3, 5, "parent"))
    same(await read(rig.other, "child"), events(0, 3) + events(3, 4, "child"))


async def owns_the_child_and_not_the_parent(rig: Rig) -> None:
    await rig.stored("parent", 2)
    before = (await rig.store.stat("parent")).revision
    async with await rig.store.fork("parent", new_header("child")):
        with raises(SessionAlreadyOwnedError):
            await rig.other.open("child", "write")
        await rig.other.open("parent", "write")
    same((await rig.other.open("child", "write")).next_seq, 2)
    same((await rig.store.stat("parent")).revision, before)


async def outlives_its_parent(rig: Rig) -> None:
    await rig.stored("parent", 3)
    async with await rig.store.fork("parent", new_header("child")) as child:
        await child.append(events(3, 5))
    await (await rig.store.fork("child", new_header("grandchild"), at=4)).close()
    await rig.store.replace("parent", [], revision=(await rig.store.stat("parent")).revision)
    same(await read(rig.other, "child"), events(0, 5))
    await rig.store.delete("parent")
    await rig.store.delete("child")
    log = await rig.other.open("grandchild", "write")
    same([log.header["parentSession"], log.inherited_event_count], ["child", 4])
    same((await log.read()).events, events(0, 4))


async def appears_whole_or_not_at_all(rig: Rig) -> None:
    whole = long_log()
    async with await rig.writer("parent") as log:
        await log.append(whole)
    forking = asyncio.create_task(rig.store.fork("parent", new_header("child"), at=299))
    while not forking.done():
        for store in rig.store, rig.other:
            if (snapshot := await store.stat("child")) is not None:
                same(snapshot.event_count, 299, "the child's event_count")
        await asyncio.sleep(0)
    await (await forking).close()
    same(await read(rig.other, "child"), whole[:299])


async def leaves_nothing_behind_when_refused(rig: Rig) -> None:
    await rig.stored("parent", 2)
    await rig.stored("taken", 1)
    with raises(SessionPersistenceNotFoundError, session_id="absent"):
        await rig.store.fork("absent", new_header("child"))
    for name in "taken", "parent":
        with raises(SessionAlreadyExistsError, session_id=name):
            await rig.store.fork("parent", new_header(name))
    for at in 3, -1, 1.0, True:
        with raises((ValueError, TypeError)):
            await rig.store.fork("parent", new_header("child"), at=at)
    same(sorted(await listed(rig.store)), ["parent", "taken"])
    same((await rig.other.open("taken", "write")).next_seq, 1)
    await rig.other.create(new_header("child"))
