"""A session that is larger than the memory allowed for going through it.

Set SESSIONWAL_FULL_SIZE=1 for a gigabyte, and pass `-s` to see the figures.
"""

import os
import random
import shutil

import pytest

from sessionwal import new_header
from tests.cli.helpers import call, event
from tests.operations.memory import measure

SESSION_BYTES = 10**9 if os.environ.get("SESSIONWAL_FULL_SIZE") else 200 * 10**6
MEMORY_BYTES_MAX = 150 * 10**6

COMMAND = "from sessionwal.cli import main; main()"
EVENTS = """
import asyncio, sessionwal

async def main():
    async with sessionwal.SessionPersistence(sys.argv[1], backend=sys.argv[2]) as store:
        async with await store.open("s", "read") as log:
            async for event in log.events():
                print(event["seq"])

asyncio.run(main())
"""


def step(seq, rng):
    """A long tool result, a message of many small parts, and small events."""
    parts = [{"type": "chunk", "dt": [1, 0, 2], "text": f"word {n} é"} for n in range(40)]
    payloads = [{"text": rng.randbytes(20_000).hex()}, {"stream": parts}, *[{"turn": seq}] * 4]
    return [event(seq + index, data, ignorable=True) for index, data in enumerate(payloads)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A folder with a store in it, and that store's one session."""
    folder, rng = tmp_path_factory.mktemp("large"), random.Random(1)

    async def write(store):
        async with await store.create(new_header("s")) as log:
            for _ in range(SESSION_BYTES // 42_000):
                await log.append(step(log.next_seq, rng))
        return await store.stat("s")

    yield folder, call(folder / "store", write)
    shutil.rmtree(folder)


def within_the_limit(name, program, *arguments):
    peak_bytes, *printed = measure(program, *arguments)
    print(f"{name}: {peak_bytes / 1e6:.0f} MB")
    assert peak_bytes < MEMORY_BYTES_MAX
    return printed


def assert_same_events(location, snapshot):
    other = call(location, lambda store: store.stat("s"))
    assert (other.event_count, other.digest) == (snapshot.event_count, snapshot.digest)
    shutil.rmtree(location)


@pytest.mark.parametrize("backend", ["native", "pure"])
def test_events(large, backend):
    folder, snapshot = large
    line_count, _ = within_the_limit(f"events(), {backend}", EVENTS, folder / "store", backend)
    assert line_count == snapshot.event_count


def test_cat(large):
    folder, snapshot = large
    line_count, size_bytes = within_the_limit("cat", COMMAND, "cat", folder / "store", "s")
    assert (line_count, size_bytes >= SESSION_BYTES) == (snapshot.event_count, True)


def test_export_and_import(large):
    folder, snapshot = large
    within_the_limit("export", COMMAND, "export", folder / "store", folder / "root")
    within_the_limit("import", COMMAND, "import", folder / "imported", folder / "root")
    assert_same_events(folder / "imported", snapshot)


def test_copy(large):
    folder, snapshot = large
    within_the_limit("copy", COMMAND, "copy", folder / "store", folder / "backup")
    assert_same_events(folder / "backup", snapshot)
