"""Each call, cancelled at each of its awaits."""

import asyncio

from sessionwal import SessionHandleClosedError, SessionSequenceError, new_header

from .._cuts import Cut, cuts
from .._expect import eventually, expect, raises, same
from .._rig import Call, Handle, Rig, events, flood, listed, long_log, read


async def an_append_is_whole_or_absent(rig: Rig) -> None:
    log = await rig.writer("s")
    for cut in cuts():
        await _cut_append(cut, log)
    await log.close()
    same(await read(rig.other, "s"), events(0, log.next_seq))


async def an_append_that_waits_for_the_buffer_is_whole_or_absent(rig: Rig) -> None:
    for cut in cuts(awaits_max=1):
        async with await rig.writer(cut.name) as log:
            await log.append(flood())
            await _cut_append(cut, log)
            await log.append(events(log.next_seq, 45))
        same(await read(rig.other, cut.name, 40), events(40, 45))


async def a_cancelled_append_leaves_no_gap_before_later_ones(rig: Rig) -> None:
    log = await rig.writer("s")
    batches = flood(), events(40, 42), events(42, 44), events(44, 46)
    big, first, cancelled, last = [asyncio.create_task(log.append(each)) for each in batches]
    await asyncio.sleep(0)
    cancelled.cancel()
    await asyncio.wait([cancelled, last])
    await asyncio.gather(big, first)
    if log.next_seq == 42:
        with raises(SessionSequenceError, expected=42):
            await last
    else:
        await last
        same(log.next_seq, 46, "next_seq")
    await log.close()
    same(await read(rig.other, "s", 40), events(40, log.next_seq))


async def a_flush_drops_the_waiter_and_not_the_write(rig: Rig) -> None:
    log = await rig.writer("s")

    async def stored() -> bool:
        snapshot = await rig.other.stat("s")
        return snapshot is not None and snapshot.event_count == log.next_seq

    for flush in log.flush, rig.store.flush:
        for cut in cuts():
            await log.append(events(log.next_seq, log.next_seq + 2))
            await cut.run(flush())
            await eventually(stored)
    same(await read(rig.other, "s"), events(0, log.next_seq))


async def a_cancelled_flush_does_not_disturb_another(rig: Rig) -> None:
    log = await rig.writer("s")
    for cut in cuts():
        await log.append(events(log.next_seq, log.next_seq + 1))
        cutting = asyncio.create_task(cut.run(log.flush()))
        await asyncio.sleep(0)
        await asyncio.gather(log.flush(), cutting)
        same(await read(rig.other, "s"), events(0, log.next_seq))


async def a_close_runs_to_its_end(rig: Rig) -> None:
    for cut in cuts():
        log = await rig.writer(cut.name, 3)
        await cut.run(log.close())
        with raises(SessionHandleClosedError):
            await log.read()
        successor = await rig.other.open(
            cut.name, "write", wait=rig.patience, create=new_header(cut.name)
        )
        same((await successor.read()).events, events(0, 3), cut.name)
        await successor.close()


async def a_close_of_the_store_runs_to_its_end(rig: Rig) -> None:
    for cut in cuts():
        store = rig.new_store()
        log = await store.create(new_header(cut.name))
        await log.append(events(0, 3))
        await cut.run(store.close())
        async with await rig.other.open(
            cut.name, "write", wait=rig.patience, create=new_header(cut.name)
        ) as successor:
            same((await successor.read()).events, events(0, 3), cut.name)


async def an_open_keeps_no_claim(rig: Rig) -> None:
    await rig.stored("s", 3)
    # With a vocabulary, a write-open also reads the log while it holds the claim.
    for store in rig.store, rig.new_store(known_event_types={"message"}):
        for cut in cuts():
            if (log := await cut.run(store.open("s", "write"))) is not None:
                await log.close()
            for successor in rig.other, store:
                await (await successor.open("s", "write")).close()


async def an_open_that_waits_stops_trying(rig: Rig) -> None:
    await rig.stored("s", 1)
    for store in rig.store, rig.other:
        async with await rig.store.open("s", "write"):
            waiting = asyncio.create_task(store.open("s", "write", wait=rig.patience))
            await asyncio.sleep(0.03)
            waiting.cancel()
            await asyncio.wait([waiting])
            expect(waiting.cancelled(), "open did not end with its cancellation")
        await asyncio.sleep(0.05)
    await rig.new_store().open("s", "write")


async def a_create_leaves_no_session(rig: Rig) -> None:
    header = new_header("s")
    make: Call
    for make in (
        lambda: rig.store.create(header),
        lambda: rig.store.open("s", "write", create=header),
    ):
        for cut in cuts():
            if (log := await cut.run(make())) is not None:
                await log.close()
            same(await listed(rig.store), [], cut.name)
            await (await rig.other.create(header)).close()


async def a_fork_is_whole_or_absent_and_keeps_no_claim(rig: Rig) -> None:
    await rig.stored("parent", 3)
    for cut in cuts():
        header = new_header(cut.name)
        if (log := await cut.run(rig.store.fork("parent", header))) is not None:
            await log.close()
        async with await rig.other.open(cut.name, "write", create=header) as log:
            same((await log.read()).events, events(0, 3 if log.header["isSeeded"] else 0), cut.name)


async def a_replace_leaves_the_old_log_or_the_new(rig: Rig) -> None:
    await rig.stored("s", 4)
    old = events(0, 4)
    for cut in cuts():
        new = events(0, 3, cut.name)
        revision = (await rig.store.stat("s")).revision
        await cut.run(rig.store.replace("s", new, revision=revision))
        async with await rig.other.open("s", "write", wait=rig.patience) as log:
            found = (await log.read()).events
        expect(found == new or (cut.made and found == old), f"neither log after {cut.name}")
        old = found


async def a_delete_or_prune_leaves_each_session_whole_or_gone(rig: Rig) -> None:
    erase: Call
    for erase in lambda: rig.store.delete("a"), lambda: rig.store.prune(max_bytes=0):
        for cut in cuts():
            for name in "ab":
                await rig.stored(name, 3)
            await cut.run(erase())
            for name in "ab":
                header = new_header(name, again=True)
                async with await rig.other.open(
                    name, "write", wait=rig.patience, create=header
                ) as log:
                    same((await log.read()).events, events(0, 0 if log.header == header else 3))
                await rig.other.delete(name)


async def a_read_leaves_the_handle_and_the_store_usable(rig: Rig) -> None:
    log, whole = await rig.writer("s"), long_log()
    await log.append(whole)
    await log.flush()
    for call in (
        log.read,
        lambda: log.tail(2),
        lambda: anext(log.events(299)),
        lambda: anext(log.follow(299)),
        lambda: rig.store.open("s", "read"),
        lambda: rig.store.stat("s"),
        rig.store.list,
    ):
        for cut in cuts(awaits_max=8):
            await cut.run(call())
            same((await log.read(298)).events, whole[298:], cut.name)


async def ends_a_follow_that_waits(rig: Rig) -> None:
    log = await rig.writer("s", 1)
    waiting = asyncio.ensure_future(anext(log.follow(1)))
    await asyncio.sleep(0.03)
    waiting.cancel()
    await asyncio.wait([waiting])
    expect(waiting.cancelled(), "follow did not end with its cancellation")
    await log.append(events(1, 2))
    same(await anext(log.follow(1)), events(1, 2)[0])


async def _cut_append(cut: Cut, log: Handle) -> None:
    start = log.next_seq
    await cut.run(log.append(events(start, start + 3)))
    allowed = (start, start + 3) if cut.made else (start + 3,)
    expect(log.next_seq in allowed, f"next_seq went from {start} to {log.next_seq}")
    same((await log.read(start)).events, events(start, log.next_seq), cut.name)
