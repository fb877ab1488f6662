"""Stores written by the first release, which every later one must open whole.

Never write these files anew: a later format gets fixtures of its own beside them. Git keeps no
empty folder, so they also lack `trash`, and most lack `journals`.
"""

import shutil
from pathlib import Path

import pytest

from sessionwal import Binary, SessionPersistence, maintenance

STORES = Path(__file__).parent / "stores"
ID = "Chat/1 \u4f1a\ud83d"
HEADER = {"version": 4, "id": ID, "createdAt": 1, "isSeeded": False, "extra": [1.5]}
CHILD = HEADER | {"id": "child", "isSeeded": True, "parentSession": ID}
VALUES = [None, True, -0.0, -(2**70), 2**64 - 1, "\0\u2028\udcb2", Binary(b"\xff"), {"": [[]]}]

# Each store's sessions: header, inherited count, event count and revision.
EXPECTED = {
    "closed": [(HEADER, 0, 132, "e8e86e957b02b8f-84-f00a77ff")],
    "torn": [(HEADER, 0, 12, "cecf43632f6ca140-c-1fc8cfad")],
    "segments": [(HEADER, 0, 33, "73c3bd43e845b30d-21-26034694")],
    "compacted": [(HEADER, 0, 30, "948ebb31522ea1f6-1e-ff4e3b89")],
    "forked": [
        (HEADER, 0, 12, "ed2cc140f98c4332-c-1fc8cfad"),
        (CHILD, 7, 9, "c74393568f437a0b-9-d5f4c790"),
    ],
    "journal": [
        (HEADER, 0, 13, "30fea68a9836d5eb-d-e5e8e99a"),
        (HEADER | {"id": "other"}, 0, 13, "6535a7edef782322-d-e5e8e99a"),
    ],
}


def events(start, stop):
    """Every third is large enough to be compressed."""
    return [
        {"type": "t", "seq": seq, "data": VALUES, "text": f"word {seq} " * (seq % 3 // 2 * 400)}
        for seq in range(start, stop)
    ]


@pytest.fixture(params=EXPECTED)
def sessions(request, root):
    shutil.copytree(STORES / request.param, root)
    return EXPECTED[request.param]


async def test_it_reads_whole(sessions, root, options):
    async with SessionPersistence(root, **options) as store:
        assert len(await store.list()) == len(sessions)
        for header, inherited, count, revision in sessions:
            log = await store.open(header["id"], "read")
            assert (log.header, log.inherited_event_count) == (header, inherited)
            assert repr((await log.read()).events) == repr(events(0, count))
            assert (await log.read(count // 2, 1)).events == events(count // 2, count // 2 + 1)
            assert (await store.stat(header["id"])).revision == revision


async def test_it_takes_more(sessions, root, options):
    for header, _, count, _ in sessions:
        async with SessionPersistence(root, **options) as store:
            await (await store.open(header["id"], "write")).append(events(count, count + 3))
        async with SessionPersistence(root, **options) as store:
            log = await store.open(header["id"], "read")
            assert (await log.read()).events == events(0, count + 3)


async def test_the_fixtures_are_what_their_names_say(root):
    async with SessionPersistence(STORES / "torn") as store:
        findings = [finding async for finding in maintenance.inspect(store, ID)]
    assert isinstance(findings[-1], maintenance.TornTail)

    assert len(list(STORES.glob("segments/sessions/*/*.seg"))) > 2

    shutil.copytree(STORES / "compacted", root / "compacted")
    async with SessionPersistence(root / "compacted") as store:
        assert not await maintenance.compact(store, ID)

    shutil.copytree(STORES / "journal", root / "bare", ignore=shutil.ignore_patterns("journals"))
    async with SessionPersistence(root / "bare") as store:
        assert [session.event_count for session in await store.list()] == [1, 1]
