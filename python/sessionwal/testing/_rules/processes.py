"""Ownership and visibility between real processes."""

import asyncio
from contextlib import suppress
from typing import Any

from sessionwal import (
    SessionAlreadyExistsError,
    SessionAlreadyOwnedError,
    SessionPersistenceNotFoundError,
    new_header,
)

from .._expect import expect, raises, same, sole_winner
from .._rig import Call, Rig, Store, events, listed, read

_SCHEDULING_SECONDS = 10
"""What a busy machine may add to the takeover time."""


async def exclude_each_other_as_writers(rig: Rig) -> None:
    far = (await rig.new_process()).store
    await rig.stored("s", 1)
    for seq, (owner, rival) in enumerate([(far, rig.store), (rig.store, far)], 1):
        log = await owner.open("s", "write")
        await log.append(events(seq, seq + 1))
        await log.flush()
        # Where locks belong to a process, closing any descriptor of the file would free them.
        await (await owner.open("s", "read")).close()
        async with rig.factory() as bystander:
            with raises(SessionAlreadyOwnedError):
                await bystander.open("s", "write")
        await _kept_out(rival)
        await log.close()
    same(await read(rig.store, "s"), events(0, 3))


async def race_and_take_turns_without_loss(rig: Rig) -> None:
    far = (await rig.new_process()).store
    for name in "abcdefgh":
        racers = [store.create(new_header(name)) for store in (far, rig.store)]
        await (await sole_winner(racers, SessionAlreadyExistsError)).close()

    async def take_turns(store: Any) -> None:
        for _ in range(10):
            log = await store.open("s", "write", wait=rig.patience, create=new_header("s"))
            seq = len((await log.read()).events)
            await log.append(events(seq, seq + 2))
            await log.close()

    await asyncio.gather(take_turns(far), take_turns(rig.store))
    same(await read(rig.other, "s"), events(0, 40))


async def see_each_flush_while_the_writer_goes_on(rig: Rig) -> None:
    far = (await rig.new_process()).store
    for name, writing, reading in ("out", rig.store, far), ("in", far, rig.store):
        log = await writing.create(new_header(name))
        same([await reading.stat(name), await listed(reading, prefix=name)], [None, []])
        await log.flush()
        reader = await reading.open(name, "read")
        same((await reader.read()).events, [])
        for count in range(2, 10, 2):
            await log.append(events(count - 2, count))
            await log.flush()
            same((await reader.read()).events, events(0, count))
            revision = (await writing.stat(name)).revision
            for snapshot in await reading.stat(name), (await reading.list(prefix=name))[0]:
                same([snapshot.event_count, snapshot.revision], [count, revision])
        await log.close()
        await writing.delete(name)
        with raises(SessionPersistenceNotFoundError, session_id=name):
            await reader.read()


async def follow_each_other(rig: Rig) -> None:
    log = await (await rig.new_process()).store.create(new_header("s"))
    await log.append(events(0, 60))
    await log.flush()

    async def write() -> None:
        for seq in range(60, 150, 3):
            await log.append(events(seq, seq + 3))
            if seq % 2:
                await log.flush()
        await log.close()

    stream = (await rig.store.open("s", "read")).follow(50)
    same([await anext(stream) for _ in range(10)], events(50, 60))
    writing = asyncio.create_task(write())
    same([await anext(stream) for _ in range(90)], events(60, 150))
    await writing


async def a_killed_owner_leaves_its_flushes_and_whole_batches(rig: Rig) -> None:
    peer = await rig.new_process()
    names = "a", "b", "empty", "unwritten"
    a, b, empty, _ = [await peer.store.create(new_header(name)) for name in names]
    await empty.flush()
    for seq in range(0, 15, 5):
        await a.append(events(seq, seq + 5))
        await b.append(events(seq, seq + 5))
        await a.flush()
        await b.flush()
    await a.append(events(15, 20))
    reader = await rig.store.open("a", "read")
    seen, revision = (await reader.read()).events, (await rig.store.stat("a")).revision
    await b.append(events(15, 20, "x" * 500_000))
    await peer.kill()

    same(sorted(await listed(rig.store)), ["a", "b", "empty"])
    wait = rig.takeover_seconds + _SCHEDULING_SECONDS
    for name, unflushed in ("a", events(15, 20)), ("b", events(15, 20, "x" * 500_000)):
        same((await read(rig.store, name))[:15], events(0, 15))
        async with await rig.store.open(name, "write", wait=wait) as log:
            kept = events(0, 15) + (unflushed if log.next_seq > 15 else [])
            same((await log.read()).events, kept)
            await log.append(events(len(kept), len(kept) + 5, "successor"))
        same(await read(rig.other, name), kept + events(len(kept), len(kept) + 5, "successor"))
    expect((await rig.store.stat("a")).revision != revision, "the revision is as it was")
    with suppress(SessionPersistenceNotFoundError):  # It may have seen a tail that was lost.
        same((await reader.read()).events[: len(seen)], seen)
    same((await rig.store.open("empty", "write", wait=wait)).next_seq, 0)
    header = new_header("unwritten", cwd="/successor")
    same((await rig.store.open("unwritten", "write", wait=wait, create=header)).header, header)


async def a_normal_exit_drains_and_releases(rig: Rig) -> None:
    peer = await rig.new_process()
    log = await peer.store.create(new_header("s"))
    await log.append(events(0, 3))
    same(await peer.exit(), 0, "the exit status")
    same((await rig.store.open("s", "write")).next_seq, 3)


async def _kept_out(rival: Store) -> None:
    revision = (await rival.stat("s")).revision
    call: Call
    for call in (
        lambda: rival.open("s", "write"),
        lambda: rival.open("s", "write", wait=0.03, create=new_header("s")),
        lambda: rival.delete("s"),
        lambda: rival.replace("s", [], revision=revision),
    ):
        with raises(SessionAlreadyOwnedError, session_id="s"):
            await call()
    with raises(SessionAlreadyExistsError, session_id="s"):
        await rival.create(new_header("s"))
    for dry_run in True, False:
        same(await rival.prune(max_bytes=0, dry_run=dry_run), [])
