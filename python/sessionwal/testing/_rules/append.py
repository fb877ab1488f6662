"""Batches: their seqs, their atomicity and their order."""

import asyncio
from typing import Any

from sessionwal import SessionSequenceError

from .._expect import expect, raises, same
from .._rig import Rig, events, flood, read


async def continues_the_log_across_reopenings(rig: Rig) -> None:
    await rig.stored("s", 2)
    for start, store in zip((2, 5, 8, 11), [rig.store, rig.other] * 2, strict=True):
        async with await store.open("s", "write") as log:
            same(log.next_seq, start)
            await log.append(events(start, start + 1))
            await log.append(tuple(events(start + 1, start + 3)))
            same(log.next_seq, start + 3)
            same((await log.read()).events, events(0, start + 3))
    same(await read(rig.store, "s"), events(0, 14))


async def an_empty_batch_changes_nothing(rig: Rig) -> None:
    log = await rig.writer("s", 2)
    await log.flush()
    before = await rig.store.stat("s")
    await log.append([])
    await log.flush()
    after = await rig.store.stat("s")
    same([log.next_seq, after.revision, after.updated_at], [2, before.revision, before.updated_at])


async def refuses_a_wrong_first_seq(rig: Rig) -> None:
    log = await rig.writer("s", 6)
    for seq in 0, 5, 7, -1, 1 << 70:
        with raises(SessionSequenceError, "expected 6", session_id="s", expected=6):
            await log.append(events(seq, seq + 1, "rewritten"))
    await log.close()
    same(await read(rig.other, "s"), events(0, 6))


async def refuses_a_whole_batch_for_one_wrong_seq(rig: Rig) -> None:
    log = await rig.writer("s", 4)
    for seq in 5, 7:
        with raises(SessionSequenceError, "expected 6", expected=6):
            await log.append(events(4, 6, "refused") + events(seq, seq + 2, "refused"))
        same(log.next_seq, 4, "next_seq")
        same((await log.read()).events, events(0, 4))
    await log.append(events(4, 8))
    await log.close()
    same(await read(rig.other, "s"), events(0, 8))


async def refuses_a_malformed_event(rig: Rig) -> None:
    log = await rig.writer("s")
    malformed: list[Any] = [
        *({"type": "t", "seq": seq} for seq in (True, 1.0, "1", None)),
        *({"type": kind, "seq": 1} for kind in (None, 7, b"t")),
        *({"type": "t"}, {"seq": 1}, None, "event", [("type", "t"), ("seq", 1)]),
    ]
    for bad in malformed:
        with raises((TypeError, ValueError), "events[1]"):
            await log.append([*events(0, 1), bad])
    for not_a_batch in events(0, 1)[0], None, "events":
        with raises(TypeError):
            await log.append(not_a_batch)
    same([log.next_seq, (await log.read()).events], [0, []])


async def needs_only_type_and_seq(rig: Rig) -> None:
    batch = [{"seq": 0, "type": "t"}, {"type": "", "extra": {"kept": True}, "seq": 1, "time": "?"}]
    async with await rig.writer("s") as log:
        await log.append(batch)
    same(await read(rig.other, "s"), batch)


async def takes_effect_in_the_order_that_calls_start(rig: Rig) -> None:
    log = await rig.writer("s")
    calls = []
    for seq in range(0, 200, 2):
        calls.append(log.append(events(seq, seq + 2)))
        if seq % 30 == 0:
            calls.append(log.flush())
    await asyncio.gather(*calls, log.close())
    same(await read(rig.other, "s"), events(0, 200))


async def admits_the_first_of_two_calls_with_one_seq(rig: Rig) -> None:
    log = await rig.writer("s")
    first, second = [asyncio.create_task(log.append(events(0, 2, text))) for text in "ab"]
    await first
    with raises(SessionSequenceError, expected=2):
        await second
    same((await log.read()).events, events(0, 2, "a"))


async def keeps_order_and_values_while_the_buffer_is_full(rig: Rig) -> None:
    log, neighbour = await rig.writer("s"), await rig.writer("neighbour")
    big = flood()
    # Small batches could slip past the large one that waits before them.
    later = [events(40, 41), events(41, 43, "y" * (1 << 20)), events(43, 44), events(44, 46)]
    calls = [asyncio.create_task(log.append(batch)) for batch in (big, *later)]
    calls.append(asyncio.create_task(neighbour.append(events(0, 2))))
    repeat = asyncio.create_task(log.append(events(44, 45)))
    await asyncio.sleep(0)
    later[-1][0]["data"]["text"] = "changed while waiting"
    with raises(SessionSequenceError, expected=46):
        await repeat
    await asyncio.gather(*calls)
    expected = [*big, *events(40, 41), *later[1], *events(43, 46)]
    same((await log.read(39)).events, expected[39:])
    await rig.store.flush()
    same(await read(rig.other, "s"), expected)
    same(await read(rig.other, "neighbour"), events(0, 2))


async def flush_covers_appends_that_wait_for_the_buffer(rig: Rig) -> None:
    log = await rig.writer("s")
    appends = asyncio.gather(log.append(flood()), log.append(events(40, 42)))
    await asyncio.create_task(log.flush())
    same(await read(rig.other, "s", 40), events(40, 42))
    await appends


async def close_keeps_appends_that_wait_for_the_buffer(rig: Rig) -> None:
    log = await rig.writer("s")
    await asyncio.gather(log.append(flood()), log.append(events(40, 42)), log.close())
    same(await read(rig.other, "s", 40), events(40, 42))


async def readers_see_whole_batches_only(rig: Rig) -> None:
    log = await rig.writer("s")
    await log.flush()
    whole = events(0, 200, "x" * 3000)

    async def write() -> None:
        for seq in range(0, 200, 5):
            await log.append(whole[seq : seq + 5])
            await (log.flush() if seq % 2 else asyncio.sleep(0))

    async def watch(store: Any) -> None:
        reader, seen = await store.open("s", "read"), 0
        while seen < len(whole):
            found = (await reader.read()).events
            expect(len(found) >= seen, f"a read went back from {seen} to {len(found)} events")
            seen = len(found)
            expect(seen % 5 == 0, f"a read ended inside a batch, after {seen} events")
            same(found, whole[:seen])
            await asyncio.sleep(0)

    await asyncio.gather(watch(rig.store), watch(rig.other), write())


async def many_sessions_do_not_mix(rig: Rig) -> None:
    async def write(name: str) -> None:
        async with await rig.writer(name) as log:
            for seq in range(0, 10, 2):
                await log.append(events(seq, seq + 2, name))
                await log.flush()
            same(await read(rig.other, name), events(0, 10, name))

    await asyncio.gather(*(write(f"s{number}") for number in range(24)))
