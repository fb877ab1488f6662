"""Headers, ids, and when a new session comes to exist."""

import asyncio
from typing import Any

from sessionwal import (
    SessionAlreadyExistsError,
    SessionAlreadyOwnedError,
    SessionPersistenceNotFoundError,
    new_header,
)

from .._expect import raises, same, sole_winner
from .._rig import Rig, Store, events, listed, read


async def gives_a_write_handle_on_an_empty_log(rig: Rig) -> None:
    header = new_header("s", cwd="/srv/app")
    log = await rig.store.create(header)
    same([log.id, log.access, log.next_seq, log.inherited_event_count], ["s", "write", 0, 0])
    same(log.header, header)
    same((await log.read()).events, [])


async def stores_the_header_verbatim(rig: Rig) -> None:
    header = {"z": [1, 1.0, None], "isSeeded": False, "createdAt": 0, "id": "s", "version": 77}
    async with await rig.store.create(header) as log:
        await log.flush()
    for access in "read", "write":
        same((await rig.other.open("s", access)).header, header)
    same((await rig.other.stat("s")).header, header)
    same((await rig.other.list())[0].header, header)


async def refuses_a_malformed_header(rig: Rig) -> None:
    good = new_header("s")
    wrong: dict[str, list[Any]] = {
        "id": ["", 7, None, b"s"],
        "version": ["4", 4.0, None, True],
        "createdAt": [-1, 1.5, "now", True],
        "isSeeded": [0, "no", None],
    }
    for key, values in wrong.items():
        lacking = {name: value for name, value in good.items() if name != key}
        for header in lacking, *({**good, key: value} for value in values):
            with raises((TypeError, ValueError), key):
                await rig.store.create(header)
    with raises(TypeError):
        await rig.store.create("s")
    same(await listed(rig.store), [])
    await rig.store.create(good)


async def keeps_the_inherited_count_outside_the_log(rig: Rig) -> None:
    header = new_header("s", isSeeded=True)
    async with await rig.store.create(header, inherited_event_count=2) as log:
        same([log.inherited_event_count, log.next_seq], [2, 0])
        await log.append(events(0, 3))
    for access in "read", "write":
        log = await rig.other.open("s", access)
        same([log.inherited_event_count, log.header], [2, header])
        same((await log.read()).events, events(0, 3))


async def wants_an_inherited_count_only_when_seeded(rig: Rig) -> None:
    for seeded, count in (True, None), (True, -1), (False, 1):
        with raises(ValueError):
            await rig.store.create(new_header("s", isSeeded=seeded), inherited_event_count=count)
    same(await listed(rig.store), [])
    for seeded in True, False:
        log = await rig.store.create(new_header(isSeeded=seeded), inherited_event_count=0)
        same(log.inherited_event_count, 0)


async def refuses_an_id_that_is_taken(rig: Rig) -> None:
    async def refused() -> None:
        for store in rig.store, rig.other:
            with raises(SessionAlreadyExistsError, session_id="s"):
                await store.create(new_header("s", cwd="/second"))

    log = await rig.writer("s")
    await refused()
    await log.append(events(0, 2))
    await log.flush()
    await refused()
    await log.close()
    await refused()
    reopened = await rig.other.open("s", "write")
    same(reopened.header, log.header)
    same((await reopened.read()).events, events(0, 2))


async def has_exactly_one_winner_in_a_race(rig: Rig) -> None:
    for session_id in "abcde":
        racers = [
            store.create(new_header(session_id, racer=racer))
            for racer, store in enumerate([rig.store, rig.other] * 3)
        ]
        winner = await sole_winner(racers, SessionAlreadyExistsError)
        await winner.flush()
        same((await rig.other.stat(session_id)).header, winner.header)


async def is_visible_to_its_own_store_at_once(rig: Rig) -> None:
    log = await rig.writer("s")
    snapshot = await rig.store.stat("s")
    same([snapshot.header, snapshot.event_count], [log.header, 0])
    same(await listed(rig.store), ["s"])
    same(await read(rig.store, "s"), [])
    with raises(SessionAlreadyOwnedError):
        await rig.store.open("s", "write")


async def is_hidden_from_other_stores_until_written(rig: Rig) -> None:
    log = await rig.writer("s")
    await log.append([])
    await asyncio.sleep(0.3)  # Long enough for a background sync, which must not store it.
    await _absent(rig.other, "s")
    await log.append(events(0, 1))
    await log.flush()
    same(await listed(rig.other), ["s"])
    same(await read(rig.other, "s"), events(0, 1))


async def is_stored_by_a_flush_even_if_empty(rig: Rig) -> None:
    log = await rig.writer("s")
    await log.flush()
    same(await listed(rig.other), ["s"])
    await log.close()
    same(await read(rig.other, "s"), [])
    same((await rig.other.open("s", "write")).next_seq, 0)


async def never_existed_if_closed_untouched(rig: Rig) -> None:
    log = await rig.writer("s")
    reader = await rig.store.open("s", "read")
    await log.append([])
    with raises(ValueError):
        await log.append(events(1, 2))
    await log.close()
    await _absent(rig.store, "s")
    await _absent(rig.other, "s")
    with raises(SessionPersistenceNotFoundError):
        await reader.read()
    await rig.other.create(new_header("s"))


async def takes_any_id_and_keeps_ids_distinct(rig: Rig) -> None:
    names = [
        *("a:b", "a_b", "A_B", "a b", "a/b", "a\\b", "a_b ", ".", "..", "../x", "/x", "CON", "-"),
        *("\0", "a\0", "a\0b", "a", "\n", "%", "'; --", "\xe9", "e\u0301", "?", "\ufffd"),
        *("\ud83d", "\udcb2", "\ud83d\ude00", "\U0001f600"),
        *("x" * 1024, "x" * 1023 + "y", "".join(chr(0x10000 + n * 997) for n in range(1024))),
    ]
    for name in names:
        async with await rig.writer(name) as log:
            await log.append(events(0, 1, name))
    same(sorted(await listed(rig.other)), sorted(names))
    for name in names:
        async with await rig.other.open(name, "read") as log:
            same([log.id, (await log.read()).events], [name, events(0, 1, name)])


async def _absent(store: Store, session_id: str) -> None:
    same(await store.stat(session_id), None)
    same(await listed(store), [])
    with raises(SessionPersistenceNotFoundError, session_id=session_id):
        await store.open(session_id, "read")
