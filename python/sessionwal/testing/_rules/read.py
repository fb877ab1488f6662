"""`read`, `tail`, `events` and `follow`: which events they give, and how fresh those are."""

import asyncio
import tracemalloc
from typing import Any

from sessionwal import SessionHandleClosedError, SessionPersistenceNotFoundError

from .._expect import expect, raises, same
from .._rig import Handle, Rig, events, long_log


async def gives_any_slice(rig: Rig) -> None:
    whole = events(0, 7)
    for log in await _readers_of_seven(rig):
        same((await log.read()).events, whole)
        for offset in *range(9), 1 << 70:
            same((await log.read(offset)).events, whole[offset:])
            for length in 0, 1, 3, 1 << 70:
                found = await log.read(offset=offset, length=length)
                same(found.events, whole[offset:][:length], f"read({offset}, {length})")
                same(found.event_state, "detached")


async def tail_gives_the_last_events(rig: Rig) -> None:
    for log in await _readers_of_seven(rig):
        for count in *range(9), 1 << 70:
            found = await log.tail(count)
            same(found.events, events(max(7 - count, 0), 7), f"tail({count})")
            same(found.event_state, "detached")


async def events_gives_the_log_so_far(rig: Rig) -> None:
    for log in await _readers_of_seven(rig):
        same([each async for each in log.events()], events(0, 7))
        for offset in range(9):
            same([each async for each in log.events(offset)], events(offset, 7))


async def finds_its_place_in_a_long_log(rig: Rig) -> None:
    whole = long_log()
    async with await rig.writer("s") as log:
        for start, stop in (0, 1), (1, 130), (130, 131), (131, 290), (290, 300):
            await log.append(whole[start:stop])
            await log.flush()
    log = await rig.other.open("s", "read")
    for offset in range(0, 300, 13):
        same((await log.read(offset, 20)).events, whole[offset : offset + 20])
    same((await log.tail(171)).events, whole[-171:])
    same([each async for each in log.events(7)], whole[7:])


async def refuses_a_negative_or_non_integer_argument(rig: Rig) -> None:
    log = await rig.writer("s", 3)
    bad: Any
    for bad in -1, 1.5, 1.0, "1", True:
        for call in (
            log.read,
            lambda value: log.read(0, value),
            log.tail,
            lambda value: anext(log.events(value)),
            lambda value: anext(log.follow(value)),
        ):
            with raises((ValueError, TypeError)):
                await call(bad)
    same((await log.read()).events, events(0, 3))


async def sees_every_append_resolved_on_its_store(rig: Rig) -> None:
    log = await rig.writer("s")
    early = await rig.store.open("s", "read")
    for count in range(1, 12):
        await log.append(events(count - 1, count))
        for reader in log, early, await rig.store.open("s", "read"):
            same((await reader.read()).events, events(0, count))
        if count % 4 == 0:
            await log.flush()


async def sees_every_flush_resolved_on_another_store(rig: Rig) -> None:
    log = await rig.writer("s")
    await log.flush()
    reader = await rig.other.open("s", "read")
    for count in range(1, 8):
        await log.append(events(count - 1, count))
        await log.flush()
        same((await reader.read()).events, events(0, count))


async def never_goes_back(rig: Rig) -> None:
    await rig.stored("s", 1)
    readers = [await store.open("s", "read") for store in (rig.store, rig.other)]
    seen = [0, 0]

    async def look() -> None:
        for index, reader in [*enumerate(readers)] * 2:
            found = (await reader.read()).events
            expect(len(found) >= seen[index], f"went back from {seen[index]} to {len(found)}")
            seen[index] = len(found)
            same(found, events(0, len(found)))

    for seq, store in enumerate([rig.store, rig.other] * 2, 1):
        log = await store.open("s", "write")
        await look()
        await log.append(events(seq, seq + 1))
        await look()
        await log.close()
        await look()
    same(seen, [5, 5])


async def events_ends_although_the_log_grows(rig: Rig) -> None:
    log = await rig.writer("s", 3)
    found = []
    async for each in log.events():
        found.append(each)
        await log.append(events(log.next_seq, log.next_seq + 1))
        expect(len(found) < 100, "events() keeps following the log")
    expect(len(found) >= 3, "events() stopped early")
    same(found, events(0, len(found)))


async def events_can_be_left_and_interleaved(rig: Rig) -> None:
    log, whole = await rig.writer("s"), long_log()
    await log.append(whole)
    await log.flush()
    left, first, second = log.events(), log.events(), log.events(150)
    same(await anext(left), whole[0])
    for seq in range(150):
        same([await anext(first), await anext(second)], [whole[seq], whole[150 + seq]])
    await log.close()
    same((await rig.other.open("s", "write")).next_seq, 300)


async def events_tail_stat_and_list_do_not_load_the_whole_log(rig: Rig) -> None:
    text = "x" * (1 << 18)
    async with await rig.writer("s") as log:
        for seq in range(192):
            await log.append(events(seq, seq + 1, text))
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before, _ = tracemalloc.get_traced_memory()
        log = await rig.other.open("s", "read")
        same([each["seq"] async for each in log.events()], list(range(192)))
        same((await log.tail(1)).events, events(191, 192, text))
        same([(await rig.other.stat("s")).event_count, len(await rig.other.list())], [192, 1])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    expect(peak - before < 24 << 20, f"a log of 48 MiB took {peak - before >> 20} MiB of memory")


async def follow_gives_old_then_new_events_once_each(rig: Rig) -> None:
    log = await rig.writer("s", 3)
    await log.flush()
    followers = [
        asyncio.create_task(_followed(reader, offset, 30))
        for reader in (log, await rig.store.open("s", "read"), await rig.other.open("s", "read"))
        for offset in (0, 2, 10)
    ]
    for seq in range(3, 30, 3):
        await log.append(events(seq, seq + 3))
        await log.flush()
        await asyncio.sleep(0.003)
    same(await asyncio.gather(*followers), [events(0, 30), events(2, 30), events(10, 30)] * 3)


async def follow_outlasts_writers(rig: Rig) -> None:
    await rig.stored("s", 1)
    follower = asyncio.create_task(_followed(await rig.store.open("s", "read"), 0, 5))
    for seq, store in enumerate([rig.other, rig.store] * 2, 1):
        await asyncio.sleep(0.02)
        expect(not follower.done(), "follow() ended by itself")
        async with await store.open("s", "write") as log:
            await log.append(events(seq, seq + 1))
    same(await follower, events(0, 5))


async def follow_raises_when_its_handle_closes_or_its_session_goes(rig: Rig) -> None:
    await rig.stored("s", 1)
    closed, orphaned = [await rig.store.open("s", "read") for _ in range(2)]
    first, second = closed.follow(), orphaned.follow()
    same([await anext(first), await anext(second)], events(0, 1) * 2)
    with raises(SessionHandleClosedError):
        await asyncio.gather(anext(first), closed.close())
    waiting = asyncio.ensure_future(anext(second))
    await rig.other.delete("s")
    with raises(SessionPersistenceNotFoundError):
        await waiting


async def _readers_of_seven(rig: Rig) -> list[Handle]:
    """Handles on two logs of seven events: one closed, and one with an unflushed end."""
    await rig.stored("closed", 7)
    log = await rig.writer("open", 3)
    await log.flush()
    await log.append(events(3, 5))
    await log.append(events(5, 7))
    return [log, await rig.store.open("open", "read"), await rig.other.open("closed", "read")]


async def _followed(log: Handle, offset: int, stop: int) -> list[Any]:
    found = []
    async for each in log.follow(offset):
        found.append(each)
        if len(found) == stop - offset:
            break
    return found
