"""The store as a whole: its barrier, its end, and its loops and threads."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sessionwal import SessionHandleClosedError, new_header

from .._expect import eventually, expect, raises, same
from .._rig import Handle, Rig, Store, events, listed, read


async def flush_covers_every_write_handle(rig: Rig) -> None:
    await rig.store.flush()
    logs = [await rig.writer(f"s{count}", count) for count in range(4)]
    reader = await rig.store.open("s1", "read")
    await rig.store.flush()
    for count, log in enumerate(logs):
        same(await read(rig.other, log.id), events(0, count))
    same((await reader.read()).events, events(0, 1))


async def flush_counts_a_closing_handle_as_flushed(rig: Rig) -> None:
    closed, closing = await rig.writer("closed", 1), await rig.writer("closing", 2)
    await closed.close()
    task = asyncio.create_task(closing.close())
    await asyncio.sleep(0)
    await rig.store.flush()
    same(await read(rig.other, "closing"), events(0, 2))
    await task


async def close_closes_every_handle_and_loses_nothing(rig: Rig) -> None:
    async with rig.store as entered:
        expect(entered is rig.store, "async with gave another object")
        logs = [await rig.writer(f"s{count}", count) for count in range(3)]
        logs.append(await rig.store.open("s1", "read"))
    for log in logs:
        with raises(SessionHandleClosedError):
            await log.read()
        await log.close()
    same(sorted(await listed(rig.other)), ["s1", "s2"])
    for count in 1, 2:
        log = await rig.other.open(f"s{count}", "write")
        same((await log.read()).events, events(0, count))


async def close_is_idempotent_and_final(rig: Rig) -> None:
    await rig.stored("s", 1)
    revision = (await rig.store.stat("s")).revision
    for store in rig.store, rig.new_store():
        await asyncio.gather(store.close(), store.close())
        await store.close()
        await _refuses_every_call(store, revision)
    same(await read(rig.other, "s"), events(0, 1))


async def close_leaves_no_claim_to_an_open_that_it_overtakes(rig: Rig) -> None:
    await rig.stored("s", 1)
    for turns in range(1, 5):
        store = rig.new_store()
        opening = asyncio.create_task(store.open("s", "write"))
        for _ in range(turns):
            await asyncio.sleep(0)
        await store.close()
        with raises(SessionHandleClosedError):
            await (await opening).read()
        await (await rig.other.open("s", "write")).close()


async def close_ends_an_open_that_waits(rig: Rig) -> None:
    async with await rig.writer("s") as log:
        await log.flush()
        waiting = asyncio.create_task(rig.other.open("s", "write", wait=rig.patience))
        await asyncio.sleep(0.03)
        await rig.other.close()
        with raises(SessionHandleClosedError):
            await waiting


async def close_stops_its_threads(rig: Rig) -> None:
    async def use() -> None:
        async with rig.factory() as store, await store.create(new_header("s")) as log:
            await log.append(events(0, 1))
            await log.flush()
            await log.read()

    async def stopped() -> bool:
        return set(threading.enumerate()) <= before

    before = set(threading.enumerate())
    with ThreadPoolExecutor(1) as pool:
        await asyncio.wrap_future(pool.submit(asyncio.run, use()))
    await eventually(stopped)


async def serves_successive_loops(rig: Rig) -> None:
    async def turn(log: Handle, store: Store) -> None:
        await log.append(events(log.next_seq, log.next_seq + 1))
        same(await read(store, "s"), events(0, log.next_seq))
        if log.next_seq % 3 == 0:
            await log.flush()

    def main() -> None:
        store = rig.new_store()  # No loop is running on this thread.
        log = asyncio.run(store.create(new_header("s")))
        for _ in range(20):
            asyncio.run(turn(log, store))
        asyncio.run(store.close())

    await asyncio.to_thread(main)
    same(await read(rig.other, "s"), events(0, 20))


async def survives_a_loop_that_ends_during_calls(rig: Rig) -> None:
    log = await rig.writer("s")
    await rig.stored("idle", 1)
    abandoned: list[asyncio.Task[Any]] = []

    async def leave_early() -> None:
        await log.append(events(log.next_seq, log.next_seq + 1))
        calls = log.flush(), log.read(), rig.store.list(), rig.store.open("idle", "write")
        abandoned[:] = map(asyncio.create_task, calls)

    for _ in range(5):
        await asyncio.to_thread(asyncio.run, leave_early())
        if not abandoned[-1].cancelled():
            await abandoned[-1].result().close()
        await (await rig.other.open("idle", "write")).close()
    await log.flush()
    same(await read(rig.other, "s"), events(0, 5))


async def serves_several_threads_at_once(rig: Rig) -> None:
    async def work(name: str) -> None:
        async with await rig.writer(name) as own:
            for seq in range(8):
                await own.append(events(seq, seq + 1, name))
                await (own if seq % 2 else rig.store).flush()
                async with await rig.store.open(
                    "shared", "write", wait=rig.patience, create=new_header("shared")
                ) as shared:
                    await shared.append(events(shared.next_seq, shared.next_seq + 1))
                same(await read(rig.store, name), events(0, seq + 1, name))

    await asyncio.gather(*(asyncio.to_thread(asyncio.run, work(name)) for name in "abcd"))
    same(await read(rig.other, "shared"), events(0, 32))


async def _refuses_every_call(store: Store, revision: str) -> None:
    for call in (
        lambda: store.create(new_header()),
        lambda: store.open("s", "read"),
        lambda: store.open("s", "write"),
        lambda: store.fork("s", new_header()),
        lambda: store.stat("s"),
        lambda: store.delete("s"),
        lambda: store.replace("s", [], revision=revision),
        lambda: store.prune(max_bytes=0),
        store.list,
        store.flush,
    ):
        with raises(SessionHandleClosedError):
            await call()
