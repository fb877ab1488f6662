"""The real workload: one long session that the harness wrote."""

import asyncio
import shutil
import subprocess
import sys

import pytest

from sessionwal import SessionPersistence, dsh
from tests.cli.helpers import call, contents, succeed
from tests.support.machine import REPOSITORY, harness_logs

SESSION_COUNT = 256

# The expected events come from the log's own JSON, not from the reader that fed the writers.
READ_BACK = """
import asyncio, sys
from sessionwal import SessionPersistence
from tests.dsh.logs import read_log

async def main(root, io, path):
    expected = read_log(path)[1:]
    async with SessionPersistence(root, io=io) as store:
        equal = 0
        for snapshot in await store.list():
            async with await store.open(snapshot.header["id"], "read") as log:
                equal += (await log.read()).events == expected
    print(equal, len(expected))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def path():
    [path] = dsh.find_logs(harness_logs() / "v4-long-zstd")
    return path


async def replay(store, path, session_count):
    with dsh.open_log(path) as log:
        header, batches = log.header, list(log)

    async def one(number):
        async with await store.create(header | {"id": f"replay-{number}"}) as handle:
            for batch in batches:
                await handle.append(batch)
                await handle.flush()

    await asyncio.gather(*map(one, range(session_count)))


async def test_many_concurrent_replays_read_back_equal_in_a_new_process(root, native_options, path):
    async with SessionPersistence(root, **native_options) as store:
        await replay(store, path, SESSION_COUNT)
    command = [sys.executable, "-c", READ_BACK, root, native_options["io"], path]
    printed = subprocess.check_output(command, cwd=REPOSITORY, text=True)
    assert printed.split() == [str(SESSION_COUNT), "1724"]
    shutil.rmtree(root)


def test_compaction_takes_at_most_three_fifths_of_the_harnesss_space(root, path):
    call(root, lambda store: replay(store, path, 1))
    before = contents(root)
    succeed("compact", root)
    stored_bytes = sum(file.stat().st_size for file in root.rglob("*") if file.is_file())
    assert stored_bytes <= 0.6 * path.stat().st_size
    assert contents(root) == before
