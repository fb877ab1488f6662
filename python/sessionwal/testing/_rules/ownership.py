"""One writer at a time, within a store and between stores."""

import asyncio
import time

from sessionwal import SessionAlreadyOwnedError, new_header

from .._expect import expect, raises, same, sole_winner
from .._rig import Rig, Store, events, listed, read


async def a_second_writer_is_refused_until_the_first_closes(rig: Rig) -> None:
    await rig.stored("s", 1)
    for seq, owner in enumerate([rig.store, rig.other], 1):
        log = await owner.open("s", "write")
        # Twice, since a refused attempt must not free the owner's claim.
        for store in [rig.store, rig.other] * 2:
            with raises(SessionAlreadyOwnedError, session_id="s"):
                await store.open("s", "write")
        await log.append(events(seq, seq + 1))
        await log.close()
    same((await rig.store.open("s", "write")).next_seq, 3)


async def racing_write_opens_have_exactly_one_winner(rig: Rig) -> None:
    await rig.stored("s", 1)
    for _ in range(5):
        racers = [store.open("s", "write") for store in [rig.store, rig.other] * 3]
        await (await sole_winner(racers, SessionAlreadyOwnedError)).close()


async def readers_neither_take_nor_free_it(rig: Rig) -> None:
    await rig.stored("s", 1)
    readers = [await store.open("s", "read") for store in (rig.store, rig.other)]
    log = await rig.store.open("s", "write")
    for reader in readers:
        same((await reader.read()).events, events(0, 1))
        await reader.close()
    await rig.other.close()
    with raises(SessionAlreadyOwnedError):
        await rig.new_store().open("s", "write")
    await log.close()


async def is_per_session(rig: Rig) -> None:
    for name in "abc":
        await rig.stored(name, 1)
    first, _second = [await rig.store.open(name, "write") for name in "ab"]
    _third = await rig.other.open("c", "write")
    await first.close()
    _first = await rig.other.open("a", "write")
    with raises(SessionAlreadyOwnedError):
        await rig.other.open("b", "write")


async def a_stale_close_does_not_free_the_next_writer(rig: Rig) -> None:
    stale = await rig.writer("s", 1)
    await stale.close()
    async with await rig.store.open("s", "write"):
        await stale.close()
        await rig.store.flush()
        with raises(SessionAlreadyOwnedError):
            await rig.other.open("s", "write")


async def wait_gives_up_no_sooner_than_asked(rig: Rig) -> None:
    async with await rig.writer("s", 1) as log:
        await log.flush()
        for store in rig.store, rig.other:
            started = time.monotonic()
            with raises(SessionAlreadyOwnedError, session_id="s"):
                await store.open("s", "write", wait=0.1)
            expect(time.monotonic() - started >= 0.09, "open gave up before its wait was over")


async def wait_gets_all_that_the_last_writer_appended(rig: Rig) -> None:
    log = await rig.writer("s", 1)
    await log.flush()
    for seq, store in enumerate([rig.store, rig.other], 1):
        waiting = asyncio.create_task(store.open("s", "write", wait=rig.patience))
        await asyncio.sleep(0.03)
        expect(not waiting.done(), "open did not wait for the writer")
        await log.append(events(seq, seq + 1))
        await log.close()
        log = await waiting
        same([log.next_seq, (await log.read()).events], [seq + 1, events(0, seq + 1)])


async def open_with_create_makes_an_absent_session_lazily(rig: Rig) -> None:
    header = new_header("s", cwd="/first")
    async with await rig.store.open("s", "write", create=header) as log:
        same([log.header, log.access, log.next_seq], [header, "write", 0])
        same([await listed(rig.store), await listed(rig.other)], [["s"], []])
        for store in rig.store, rig.other:
            with raises(SessionAlreadyOwnedError):
                await store.open("s", "write", create=header)
    same(await rig.store.stat("s"), None)


async def open_with_create_keeps_an_existing_session(rig: Rig) -> None:
    header = new_header("s", cwd="/first")
    async with await rig.store.open("s", "write", create=header) as log:
        await log.append(events(0, 2))
    log = await rig.other.open("s", "write", create=new_header("s", cwd="/second"))
    same([log.header, log.next_seq], [header, 2])


async def open_with_create_refuses_a_header_that_does_not_fit(rig: Rig) -> None:
    for access, header in (
        ("read", new_header("s")),
        ("write", new_header("another")),
        ("write", new_header("s", isSeeded=True)),
        ("write", {"id": "s"}),
    ):
        with raises((ValueError, TypeError)):
            await rig.store.open("s", access, create=header)
    same(await listed(rig.store), [])
    await rig.other.create(new_header("s"))


async def writers_that_take_turns_lose_nothing(rig: Rig) -> None:
    stores = [rig.store, rig.other, rig.new_store()] * 2
    await asyncio.gather(*(_take_turns(store, 4, rig.patience) for store in stores))
    same(await read(rig.store, "s"), events(0, 24))


async def _take_turns(store: Store, turns: int, wait: float) -> None:
    for _ in range(turns):
        async with await store.open("s", "write", wait=wait, create=new_header("s")) as log:
            seq = len((await log.read()).events)
            await log.append(events(seq, seq + 1))
