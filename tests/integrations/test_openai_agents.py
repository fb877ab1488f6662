import asyncio
import contextlib
import json
import random

import pytest
from agents import Agent, Runner, SessionSettings, SQLiteSession, function_tool
from agents.memory import Session as SessionProtocol
from agents.testing import ScriptedModel, assistant_message, function_call

from sessionwal.integrations.openai_agents import Session
from tests.integrations.helpers import AWKWARD, in_processes


def items(start, stop):
    return [{"role": "user", "content": f"item {number}"} for number in range(start, stop)]


def random_call(rng):
    extra = rng.choice([{}, AWKWARD, {1: (2, None)}])
    calls = [
        ("add_items", [[{"n": rng.random(), **extra} for _ in range(rng.choice([0, 1, 1, 2, 9]))]]),
        ("get_items", [rng.choice([None, 0, 1, 2, 5, 20, 10**6])]),
        ("pop_item", []),
        ("clear_session", []),
    ]
    return rng.choices(calls, weights=[12, 14, 22, 1])[0]


@pytest.mark.parametrize("settings", [None, {"limit": 3}])
async def test_random_operations_match_sqlite(store, other, settings):
    rng = random.Random(repr(settings))
    ours = [Session("chat", each, session_settings=settings) for each in (store, other)]
    with contextlib.closing(SQLiteSession("chat", session_settings=settings)) as sqlite:
        for _ in range(300):
            name, arguments = random_call(rng)
            found = await getattr(rng.choice(ours), name)(*arguments)
            assert repr(found) == repr(await getattr(sqlite, name)(*arguments)), name


async def test_awkward_values_survive(store, other):
    deep = json.loads("[" * 300 + "]" * 300)
    await Session("chat", store).add_items([AWKWARD, {"deep": deep}])
    assert repr(await Session("chat", other).get_items()) == repr([AWKWARD, {"deep": deep}])


async def test_a_batch_with_a_bad_item_stores_nothing(native):
    session = Session("chat", native)
    with pytest.raises(TypeError):
        await session.add_items([*items(0, 1), {"content": object()}])
    assert await session.pop_item() is None
    assert await native.list() == []


async def test_it_is_a_session_as_the_protocol_describes_it(native):
    session = Session("chat", native, session_settings=SessionSettings(limit=1))
    await session.add_items(items(0, 3))
    assert isinstance(session, SessionProtocol)
    assert await session.get_items() == items(2, 3)
    assert await session.get_items(-1) == []
    with pytest.raises(TypeError, match="an id must be a str, not int"):
        Session(7, native)


async def test_concurrent_pops_each_get_another_item(store, other):
    await Session("chat", store).add_items(items(0, 10))
    popped = await asyncio.gather(
        *(Session("chat", each).pop_item() for each in [store, other] * 6)
    )
    assert sorted(filter(None, popped), key=str) == items(0, 10)


async def test_clearing_takes_the_bytes_off_the_disk(native, root):
    def on_disk():
        return b"".join(path.read_bytes() for path in root.rglob("*") if path.is_file())

    session = Session("chat", native)
    await session.add_items([{"content": "the-secret"}])
    await session.pop_item()
    assert b"the-secret" in on_disk()
    await session.clear_session()
    assert b"the-secret" not in on_disk()


async def test_the_last_items_cost_the_same_in_a_long_conversation(native, events_read):
    session = Session("chat", native)
    await session.add_items(items(0, 5000))
    events_read.clear()
    assert await Session("chat", native).get_items(20) == items(4980, 5000)
    assert len(events_read) == 20
    assert await session.get_items() == items(0, 5000)

    for _ in range(60):
        await session.add_items(items(0, 1))
        await session.pop_item()
        await session.pop_item()
    events_read.clear()
    assert await Session("chat", native).get_items(20) == items(4920, 4940)
    assert len(events_read) < 50


@function_tool
def double(number: int) -> int:
    return 2 * number


async def take_turn(session, turn):
    """What the model is sent in a turn that calls a tool."""
    call = function_call("double", {"number": turn}, call_id=f"call-{turn}")
    model = ScriptedModel([[call], [assistant_message(f"answer {turn}", item_id=f"msg_{turn}")]])
    await Runner.run(Agent("a", model=model, tools=[double]), f"question {turn}", session=session)
    return model.calls[0].input


@pytest.mark.parametrize("settings", [None, {"limit": 2}])
def test_a_runner_keeps_its_history_across_processes(new_store, settings):
    async def ours(turn):
        async with new_store() as store:
            return await take_turn(Session("chat", store, session_settings=settings), turn)

    async def sqlite():
        with contextlib.closing(SQLiteSession("chat", session_settings=settings)) as session:
            return [await take_turn(session, turn) for turn in range(3)][-1]

    for turn in range(2):
        in_processes(lambda _, turn=turn: ours(turn), 1)
    sent = asyncio.run(ours(2))
    assert sent == asyncio.run(sqlite())
    assert "answer 1" in str(sent)
