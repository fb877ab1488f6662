"""A handle's attributes, its access, and its end."""

import asyncio
import gc
import warnings

from sessionwal import SessionHandleClosedError, SessionReadOnlyError, new_header

from .._expect import expect, raises, same
from .._rig import Handle, Rig, events, read


async def describes_its_session(rig: Rig) -> None:
    await rig.stored("s", 3)
    for access in "read", "write":
        log = await rig.other.open("s", access)
        same([log.id, log.access, log.inherited_event_count], ["s", access, 0])
    same(log.next_seq, 3)


async def has_read_only_attributes(rig: Rig) -> None:
    log = await rig.writer("s")
    for name in "id", "header", "inherited_event_count", "access", "next_seq":
        with raises(AttributeError):
            setattr(log, name, getattr(log, name))


async def refuses_mutations_with_read_access(rig: Rig) -> None:
    await rig.stored("s", 2)
    log = await rig.store.open("s", "read")
    for batch in events(2, 3), []:
        with raises(SessionReadOnlyError, session_id="s"):
            await log.append(batch)
    with raises(SessionReadOnlyError, session_id="s"):
        await log.flush()
    same((await log.read()).events, events(0, 2))


async def close_makes_appends_durable(rig: Rig) -> None:
    log = await rig.writer("s", 2)
    await log.close()
    log = await rig.other.open("s", "write")
    await log.append(events(2, 5))
    await log.close()
    same(await read(rig.new_store(), "s"), events(0, 5))


async def close_is_idempotent(rig: Rig) -> None:
    log = await rig.writer("s", 2)
    reader = await rig.store.open("s", "read")
    await asyncio.gather(log.close(), log.close(), reader.close(), reader.close())
    successor = await rig.store.open("s", "write")
    await log.close()
    await reader.close()
    await successor.append(events(2, 3))
    await successor.flush()
    same(await read(rig.other, "s"), events(0, 3))


async def a_second_close_waits_for_the_first(rig: Rig) -> None:
    log = await rig.writer("s", 2)
    first = asyncio.create_task(log.close())
    await asyncio.sleep(0)
    await log.close()
    same((await rig.other.open("s", "write")).next_seq, 2)
    await first


async def refuses_every_call_once_closed(rig: Rig) -> None:
    writer = await rig.writer("s", 2)
    for log in await rig.store.open("s", "read"), writer:
        await log.close()
        await _refuses_every_call(log)
    same(await read(rig.other, "s"), events(0, 2))


async def refuses_every_call_from_the_start_of_close(rig: Rig) -> None:
    log = await rig.writer("s", 2)
    await asyncio.gather(log.close(), _refuses_every_call(log))
    same(await read(rig.other, "s"), events(0, 2))


async def async_with_closes_also_on_an_error(rig: Rig) -> None:
    log = await rig.writer("s")
    with raises(ZeroDivisionError):
        async with log as entered:
            expect(entered is log, "async with gave another object")
            await log.append(events(0, 2))
            raise ZeroDivisionError
    await _refuses_every_call(log)
    same((await rig.other.open("s", "write")).next_seq, 2)


async def closing_a_reader_leaves_other_handles_alone(rig: Rig) -> None:
    log = await rig.writer("s", 1)
    first, second = [await rig.store.open("s", "read") for _ in range(2)]
    await first.close()
    await log.append(events(1, 2))
    await log.close()
    same((await second.read()).events, events(0, 2))


async def a_dropped_writer_is_drained_and_released_with_a_warning(rig: Rig) -> None:
    log = await rig.writer("s", 3)
    await asyncio.sleep(0)
    gc.collect()  # So that no other garbage warns below.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del log
        gc.collect()
    expect(any(each.category is ResourceWarning for each in caught), "no ResourceWarning")
    successor = await rig.other.open("s", "write", wait=rig.patience, create=new_header("s"))
    same((await successor.read()).events, events(0, 3))


async def keeps_its_store_alive(rig: Rig) -> None:
    async with await rig.factory().create(new_header("s")) as log:
        await asyncio.sleep(0)
        gc.collect()
        await log.append(events(0, 2))
        await log.flush()
    same(await read(rig.other, "s"), events(0, 2))


async def _refuses_every_call(log: Handle) -> None:
    for call in (
        lambda: log.append(events(2, 3)),
        lambda: log.append([]),
        log.flush,
        log.read,
        lambda: log.read(0, 0),
        lambda: log.tail(1),
        lambda: anext(log.events()),
        lambda: anext(log.follow()),
    ):
        with raises(SessionHandleClosedError, session_id="s"):
            await call()
