"""Erasing a session."""

import asyncio
from contextlib import suppress

from sessionwal import SessionAlreadyOwnedError, SessionPersistenceNotFoundError, new_header

from .._expect import expect, raises, same
from .._rig import Rig, events, listed, long_log, read


async def erases_one_session_for_every_store(rig: Rig) -> None:
    await rig.stored("s", 3)
    await rig.stored("s2", 2)
    same(await read(rig.other, "s"), events(0, 3))
    same(await rig.store.delete("s"), True)
    for store in rig.store, rig.other:
        same([await store.stat("s"), await listed(store)], [None, ["s2"]])
        for access in "read", "write":
            with raises(SessionPersistenceNotFoundError):
                await store.open("s", access)
        same(await read(store, "s2"), events(0, 2))


async def is_false_for_an_absent_session(rig: Rig) -> None:
    same(await rig.store.delete("s"), False)
    await rig.stored("s", 1)
    racers = [store.delete("s", wait=rig.patience) for store in [rig.store, rig.other] * 2]
    same(sorted(await asyncio.gather(*racers)), [False, False, False, True])


async def frees_the_id(rig: Rig) -> None:
    await rig.stored("s", 5)
    await rig.store.delete("s")
    header = new_header("s", cwd="/second")
    async with await rig.other.create(header) as log:
        same((await log.read()).events, [])
        await log.append(events(0, 2, "new"))
    log = await rig.store.open("s", "write")
    same([log.header, (await log.read()).events], [header, events(0, 2, "new")])


async def is_refused_while_there_is_a_writer(rig: Rig) -> None:
    log = await rig.writer("s")
    with raises(SessionAlreadyOwnedError, session_id="s"):
        await rig.store.delete("s")
    await log.flush()
    for store in rig.store, rig.other:
        with raises(SessionAlreadyOwnedError, session_id="s"):
            await store.delete("s", wait=0.02)
    await log.append(events(0, 2))
    await log.close()
    same(await read(rig.other, "s"), events(0, 2))


async def can_wait_for_the_writer(rig: Rig) -> None:
    log = await rig.writer("s", 1)
    await log.flush()
    waiting = asyncio.create_task(rig.other.delete("s", wait=rig.patience))
    await asyncio.sleep(0.03)
    expect(not waiting.done(), "delete did not wait for the writer")
    await log.append(events(1, 2))
    await log.close()
    same([await waiting, await rig.store.stat("s")], [True, None])


async def ends_open_readers_even_if_the_id_is_used_again(rig: Rig) -> None:
    await rig.stored("s", 2)
    readers = [await store.open("s", "read") for store in (rig.store, rig.other)]
    for reader in readers:
        await reader.read()
    await rig.store.delete("s")
    for reused in False, True:
        if reused:
            async with await rig.writer("s") as log:
                await log.append(events(0, 4, "new"))
        for reader in readers:
            for call in reader.read(), reader.read(2), reader.tail(1), anext(reader.events()):
                with raises(SessionPersistenceNotFoundError, session_id="s"):
                    await call


async def never_silently_shortens_an_iteration(rig: Rig) -> None:
    whole = long_log()
    async with await rig.writer("s") as log:
        await log.append(whole)
    stream = (await rig.other.open("s", "read")).events()
    found = [await anext(stream)]
    await rig.store.delete("s")
    with suppress(SessionPersistenceNotFoundError):
        async for each in stream:
            found.append(each)
        same(len(found), len(whole), "the number of events")
    same(found, whole[: len(found)])
