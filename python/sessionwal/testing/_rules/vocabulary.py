"""`known_event_types` and `session_version`."""

from typing import Any

from sessionwal import SessionFormatUnsupportedError, new_header

from .._expect import raises, same
from .._rig import Rig, events, listed, read

_UNKNOWN = {"type": "plugin/verdict", "seq": 17, "data": "hunter2"}


async def is_open_by_default(rig: Rig) -> None:
    for version in 0, 99:
        async with await rig.store.create(new_header(f"v{version}", version=version)) as log:
            await log.append([*events(0, 17), _UNKNOWN])
        log = await rig.other.open(f"v{version}", "write")
        same((await log.tail(1)).events, [_UNKNOWN])


async def append_takes_an_unknown_type(rig: Rig) -> None:
    async with await _strict(rig).create(new_header("s")) as log:
        await log.append([*events(0, 17), _UNKNOWN])
    same(await read(rig.other, "s", 17), [_UNKNOWN])


async def a_read_that_meets_an_unknown_type_is_refused(rig: Rig) -> None:
    await _store_unknown(rig, "s")
    log = await _strict(rig).open("s", "read")

    async def drain(stream: Any) -> None:
        async for _ in stream:
            pass

    for call in (
        log.read,
        lambda: log.read(17, 1),
        lambda: log.tail(3),
        lambda: drain(log.events()),
        lambda: drain(log.follow()),
    ):
        with _refused("s"):
            await call()
    same((await log.read(0, 17)).events, events(0, 17))
    same((await log.tail(2)).events, events(18, 20))


async def a_write_open_that_meets_an_unknown_type_is_refused_and_keeps_no_claim(rig: Rig) -> None:
    await _store_unknown(rig, "s")
    strict = _strict(rig)
    for _ in range(2):
        with _refused("s"):
            await strict.open("s", "write")
    same((await rig.other.open("s", "write")).next_seq, 20)


async def a_fork_that_is_refused_leaves_no_child(rig: Rig) -> None:
    await _store_unknown(rig, "s")
    strict = _strict(rig)
    with raises(SessionFormatUnsupportedError, "plugin/verdict", "17"):
        await strict.fork("s", new_header("child"))
    same(await listed(rig.other), ["s"])
    same((await strict.fork("s", new_header("child"), at=17)).next_seq, 17)


async def only_ignorable_true_excuses_an_unknown_type(rig: Rig) -> None:
    strict = _strict(rig)
    await _store_unknown(rig, "true", ignorable=True)
    log = await strict.open("true", "write")
    same((await log.read(17, 1)).events, [{**_UNKNOWN, "ignorable": True}])
    for flag in False, 1, "yes":
        await _store_unknown(rig, str(flag), ignorable=flag)
        with _refused(str(flag)):
            await read(strict, str(flag))


async def an_empty_vocabulary_knows_no_type(rig: Rig) -> None:
    await rig.stored("s", 1)
    with raises(SessionFormatUnsupportedError, "message"):
        await read(rig.new_store(known_event_types=[]), "s")


async def stat_list_and_delete_ignore_event_types(rig: Rig) -> None:
    await _store_unknown(rig, "s")
    strict = _strict(rig)
    same([(await strict.stat("s")).event_count, await listed(strict)], [20, ["s"]])
    same(await strict.delete("s"), True)


async def another_header_version_is_refused_as_older_or_newer(rig: Rig) -> None:
    strict = rig.new_store(session_version=4)
    for name, version, age in ("a", 3, "older"), ("b", 5, "newer"):
        async with await rig.store.create(new_header(name, version=version)) as log:
            await log.append(events(0, 1))
        with raises(SessionFormatUnsupportedError, age, session_id=name):
            await read(strict, name)
        with raises(SessionFormatUnsupportedError, age, session_id=name):
            await strict.open(name, "write")
        await (await rig.other.open(name, "write")).close()


async def another_header_version_does_not_fail_the_list(rig: Rig) -> None:
    await rig.stored("current", 1)
    async with await rig.store.create(new_header("future", version=5)) as log:
        await log.flush()
    strict = rig.new_store(session_version=4)
    same([await listed(strict), await listed(strict, limit=1)], [["current"], ["current"]])
    same(await read(strict, "current"), events(0, 1))


def _strict(rig: Rig) -> Any:
    return rig.new_store(known_event_types={"message"})


def _refused(session_id: str) -> Any:
    words = "plugin/verdict", "17"
    return raises(SessionFormatUnsupportedError, *words, session_id=session_id, hiding="hunter2")


async def _store_unknown(rig: Rig, session_id: str, **fields: Any) -> None:
    async with await rig.writer(session_id, 17) as log:
        await log.append([{**_UNKNOWN, **fields}, *events(18, 20)])
