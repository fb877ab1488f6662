"""What can be stored, what cannot, and who owns the objects."""

import asyncio
import enum
from collections import OrderedDict, UserDict
from datetime import date
from decimal import Decimal
from types import MappingProxyType
from typing import Any

from sessionwal import Binary, new_header

from .._expect import raises, same
from .._rig import Rig, event, events, listed, read

_SECRET = "the password is hunter2"


async def numbers_read_back_exactly(rig: Rig) -> None:
    edges = [1 << bits for bits in (5, 7, 8, 15, 16, 31, 32, 53, 63, 64, 71, 72, 128, 20_000)]
    integers = [sign * edge + step for edge in edges for sign in (1, -1) for step in (-1, 0, 1)]
    floats = [0.0, -0.0, 0.1, 1e22, 2.0**53, 5e-324, -1.7976931348623157e308]
    await _round_trip(rig, [[*integers, *floats], 1, 1.0, True, 0, False, None])


async def text_reads_back_exactly_in_values_and_keys(rig: Rig) -> None:
    texts = [
        *("", "\0", "a\0b", "\r\n", "\x85\u2028\u2029", "\ufeffa", "\uffff", "\\u0000", "'\"\\"),
        *("\xe9", "e\u0301", "\U0001f600", "a\ud83d", "\udcb2", "\ud83d\ude00", "\ude00\ud83d"),
        *(letter * size for letter in "a\xe9" for size in (31, 32, 255, 256, 65_535, 65_536)),
    ]
    await _round_trip(rig, [texts, {text: text for text in texts}])


async def containers_keep_their_shape_and_key_order(rig: Rig) -> None:
    shared = {"twice": [1]}
    wide = [list(range(size)) for size in (15, 16, 65_536)]
    keyed = {str(-number): number for number in range(300)}
    ordered = {"b": 1, "10": 2, "a": 3, "2": 4, "__proto__": 5, "": 6}
    await _round_trip(rig, [{}, [], [[], {}], ordered, [shared, shared], wide, keyed])


async def binary_reads_back_as_binary(rig: Rig) -> None:
    await _round_trip(rig, [Binary(b""), {"in": [Binary(bytes(range(256)) * 300)]}, Binary(b"a")])


async def other_containers_and_subclasses_become_their_json_value(rig: Rig) -> None:
    class Role(str, enum.Enum):  # noqa: UP042 - unlike a StrEnum, its str() is not its value
        USER = "user"

    class Level(enum.IntEnum):
        ZERO = 0

    class Ratio(float):
        pass

    given = [(1, (2,)), OrderedDict(b=1, a=2), UserDict(a=Ratio(0.5)), {Role.USER: Level.ZERO}]
    plain = [[1, [2]], {"b": 1, "a": 2}, {"a": 0.5}, {"user": 0}]
    header = new_header("user")
    async with await rig.store.create(MappingProxyType({**header, "id": Role.USER})) as log:
        await log.append([MappingProxyType({"type": Role.USER, "seq": Level.ZERO, "data": given})])
        same([log.id, log.header], ["user", header])
    same(await read(rig.other, "user"), [{"type": "user", "seq": 0, "data": plain}])


async def other_values_are_refused_by_path_and_never_quoted(rig: Rig) -> None:
    loop: list[Any] = [_SECRET]
    loop.append(loop)
    log = await rig.writer("s", 1)
    for bad in (
        *(float("nan"), float("inf"), float("-inf"), loop, {1: _SECRET}, {None: 1}, {b"k": 1}),
        *(_SECRET.encode(), bytearray(_SECRET.encode()), {_SECRET}, ValueError(_SECRET)),
        *(object(), Decimal(1), date(2020, 1, 1), 1j, range(2), iter([1])),
    ):
        data = {"text": _SECRET, "score": bad}
        with raises(TypeError, "events[1].data.score", hiding="hunter2"):
            await log.append([event(1, "refused"), event(2, data)])
        with raises(TypeError, "header.data.score", hiding="hunter2"):
            await rig.store.create(new_header("refused", data=data))
    with raises(TypeError, "events[0].data[2].deep[0]"):
        await log.append([event(1, [0, 1, {"deep": [float("nan")]}])])
    same(log.next_seq, 1, "next_seq")
    await log.append(events(1, 2))
    await log.close()
    same(await read(rig.other, "s"), events(0, 2))
    same(await listed(rig.store), ["s"])


async def nesting_is_limited_to_200(rig: Rig) -> None:
    # The event or header is the first level.
    await _round_trip(rig, [_nested(199)])
    log = await rig.store.open("s", "write")
    for depth in 200, 5000:
        with raises(ValueError):
            await log.append([event(1, "refused"), event(2, _nested(depth))])
        with raises(ValueError):
            await rig.store.create(new_header("deep", data=_nested(depth)))
    same(log.next_seq, 1, "next_seq")


async def a_header_is_limited_to_one_mebibyte(rig: Rig) -> None:
    with raises(ValueError):
        await rig.store.create(new_header("s", notes="x" * (1 << 20)))
    header = new_header("s", notes="x" * ((1 << 20) - 1000))
    async with await rig.store.create(header) as log:
        await log.flush()
    same((await rig.other.stat("s")).header, header)


async def an_id_is_limited_to_1024_characters(rig: Rig) -> None:
    with raises(ValueError):
        await rig.store.create(new_header("x" * 1025))
    for access in "read", "write":
        with raises(ValueError):
            await rig.store.open("x" * 1025, access)
    same(await listed(rig.store), [])


async def are_captured_when_the_call_first_runs(rig: Rig) -> None:
    tags, batch = ["kept"], events(0, 2)
    creating = asyncio.create_task(rig.store.create(new_header("s", tags=tags)))
    await asyncio.sleep(0)
    tags.clear()
    log = await creating
    appending = asyncio.create_task(log.append(batch))
    await asyncio.sleep(0)
    batch[0]["data"]["parts"].append("changed")
    batch.pop()
    await appending
    same((await log.read()).events, events(0, 2))
    await log.close()
    same(await read(rig.other, "s"), events(0, 2))
    same((await rig.other.stat("s")).header["tags"], ["kept"])


async def results_belong_to_the_caller(rig: Rig) -> None:
    header = new_header("s", tags=["kept"])
    log = await rig.store.create(new_header("s", createdAt=header["createdAt"], tags=["kept"]))
    await log.append(events(0, 2))
    for _ in "unflushed", "flushed":
        streamed = [each async for each in log.events()]
        for found in (await log.read()).events, (await log.tail(2)).events, streamed:
            found[0]["data"]["parts"].append("changed")
            found.pop()
        for holder in log, await rig.store.stat("s"), *await rig.store.list():
            holder.header["tags"].append("changed")
        same([log.header, (await rig.store.stat("s")).header], [header, header])
        same((await log.read()).events, events(0, 2))
        await log.flush()
    same((await rig.other.stat("s")).header, header)
    same(await read(rig.other, "s"), events(0, 2))


async def _round_trip(rig: Rig, values: list[Any]) -> None:
    """Store each value as an event's data, and the first in the header too."""
    batch = [event(seq, value) for seq, value in enumerate(values)]
    header = new_header("s", data=values[0])
    async with await rig.store.create(header) as log:
        await log.append(batch)
        same((await log.read()).events, batch)
    async with await rig.other.open("s", "read") as log:
        same(log.header, header)
        same((await log.read()).events, batch)


def _nested(depth: int) -> Any:
    value: Any = None
    for level in range(depth):
        value = [value] if level % 2 else {"in": value}
    return value
