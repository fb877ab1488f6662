"""Large logs and many sessions, on every file backend. Cost is counted in bytes, not seconds."""

import json
import random
import re
import shutil
from itertools import islice
from pathlib import Path

import pytest

from sessionwal import Binary, SessionPersistence, new_header
from tests.cli.helpers import call, event, events
from tests.operations.memory import measure
from tests.support.frames import BATCH, CLOSE, Forger

HUGE_SEQ, EVENT_COUNT = 700, 1401


def bytes_read():
    """By this process so far, from the page cache too."""
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.fixture(scope="module")
def long_log(tmp_path_factory):
    """200 MB that cannot be compressed, 60 MB of it in one event."""
    root, rng = tmp_path_factory.mktemp("long"), random.Random(12)

    async def write(store):
        async with await store.create(new_header("s")) as log:
            for seq in range(EVENT_COUNT):
                size_bytes = 60_000_000 if seq == HUGE_SEQ else 100_000
                await log.append([event(seq, Binary(rng.randbytes(size_bytes)))])

    call(root, write)
    yield root
    shutil.rmtree(root)


async def test_resuming_a_long_log_reads_only_its_end(long_log, options):
    async with SessionPersistence(long_log, **options) as store:
        await store.stat("absent")
        before = bytes_read()
        async with await store.open("s", "write") as log:
            last = (await log.tail(20)).events
        assert 2_000_000 <= bytes_read() - before < 8_000_000
    assert [one["seq"] for one in last] == list(range(EVENT_COUNT - 20, EVENT_COUNT))


async def test_resuming_reads_as_little_wherever_the_last_segment_begins(root, options):
    rng, seqs = random.Random(13), iter(range(200))

    async def add(log, count):
        await log.append(
            [event(seq, Binary(rng.randbytes(100_000))) for seq in islice(seqs, count)]
        )
        await log.close()

    async with SessionPersistence(root, **options) as store:
        await add(await store.create(new_header("s")), 170)
        for _ in range(22):
            await add(await store.open("s", "write"), 1)
            before = bytes_read()
            async with await store.open("s", "write") as log:
                await log.tail(20)
            assert 2_000_000 <= bytes_read() - before < 4_500_000
    assert len(list(root.glob("sessions/*/*.seg"))) == 2


ITERATE = """
import asyncio, json, sessionwal

async def main():
    async with sessionwal.SessionPersistence(sys.argv[1], **json.loads(sys.argv[2])) as store:
        async with await store.open("s", "read") as log:
            async for event in log.events(int(sys.argv[3])):
                print(event["seq"])

asyncio.run(main())
"""


def test_iterating_needs_memory_for_the_largest_event_alone(long_log, options):
    after_it, *_ = measure(ITERATE, long_log, json.dumps(options), HUGE_SEQ + 1)
    whole, line_count, _ = measure(ITERATE, long_log, json.dumps(options), 0)
    assert line_count == EVENT_COUNT
    assert after_it < 70_000_000  # The size of the events that it went through.
    assert whole - after_it < 6 * 60_000_000


async def test_an_event_past_the_limit_is_refused_at_append(root, options):
    async with SessionPersistence(root, **options) as store:
        async with await store.create(new_header("s")) as log:
            with pytest.raises(ValueError, match="256 MiB"):
                await log.append([event(0, Binary(256 << 20))])
            await log.append(events(1))
        assert (await store.stat("s")).event_count == 1


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """10,000 sessions of 100 tenants. The bodies of one tenant's are large, and no events."""
    root = tmp_path_factory.mktemp("crowd")
    for number in range(10_000):
        forger = Forger(root, f"tenant-{number % 100}:{number}")
        if number % 100 == 7:
            forger.frame(BATCH, b"\xc1" * 1_000_000, 5, time=number)
        forger.frame(CLOSE, time=number)
    yield root
    shutil.rmtree(root)


async def test_listing_one_tenants_newest_sessions_reads_no_event_bodies(crowd, options):
    async with SessionPersistence(crowd, **options) as store:
        await store.stat("absent")
        before = bytes_read()
        page = await store.list(prefix="tenant-7:", limit=20)
        assert bytes_read() - before < 100 * 1_000_000 / 20
    assert [(s.header["id"], s.event_count) for s in page] == [
        (f"tenant-7:{number}", 5) for number in range(9907, 7907, -100)
    ]
