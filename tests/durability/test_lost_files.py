"""Files that are removed or replaced under their writer, and file systems that cannot lock."""

import asyncio
import errno
import os
import shutil

import pytest

from sessionwal import (
    Binary,
    SessionOwnershipLostError,
    SessionPersistence,
    new_header,
)
from tests.durability.helpers import MIB, events, failure_of, put, segment_of, stored, until, writer
from tests.durability.processes import isolated


def swap_for_a_copy(path):
    aside = path.rename(path.with_name("aside"))
    (shutil.copytree if aside.is_dir() else shutil.copy)(aside, path)


def restore(path):
    """As from a backup. The new file is likely to get the old one's inode number."""
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data)


def swap_for_a_file(path):
    shutil.rmtree(path)
    path.touch()


LOSSES = {
    "store removed": shutil.rmtree,
    "store moved": lambda root: root.rename(root.with_name("moved")),
    "store replaced": swap_for_a_copy,
    "store replaced by a file": swap_for_a_file,
    "session removed": lambda root: shutil.rmtree(segment_of(root).parent),
    "session replaced": lambda root: swap_for_a_copy(segment_of(root).parent),
    "segment removed": lambda root: segment_of(root).unlink(),
    "segment restored": lambda root: restore(segment_of(root)),
    "segment cut": lambda root: os.truncate(segment_of(root), 100),
    "lock file removed": lambda root: (root / "locks").unlink(),
    "lock file replaced": lambda root: restore(root / "locks"),
}


async def assert_lost(log):
    for call in log.flush, lambda: put(log), lambda: log.append([]), log.close:
        with pytest.raises(SessionOwnershipLostError):
            await call()


@pytest.mark.parametrize("pending", [0, 1], ids=["idle", "appending"])
@pytest.mark.parametrize("loss", LOSSES)
@isolated
async def test_a_writer_notices_before_its_next_flush(root, options, loss, pending):
    async with SessionPersistence(root, **options) as store:
        log = await writer(store)
        LOSSES[loss](root)
        await log.append(events(1, 1 + pending))
        await assert_lost(log)


@pytest.mark.parametrize("company", [0, 7], ids=["alone", "among others"])
@pytest.mark.parametrize("loss", ["store removed", "session removed", "lock file replaced"])
@isolated
async def test_a_loss_during_the_sync_fails_that_flush(root, options, tap, loss, company):
    async with tap.store(root, options) as store:
        logs = [await writer(store, name) for name in ["s", *map(str, range(company))]]
        await asyncio.gather(*map(put, logs))
        with tap.hold("sync") as held:
            flushes = asyncio.gather(*map(put, logs), return_exceptions=True)
            await until(lambda: held.hits)
            LOSSES[loss](root)
        assert isinstance((await flushes)[0], SessionOwnershipLostError)
        await assert_lost(logs[0])
        await asyncio.gather(*(log.close() for log in logs), return_exceptions=True)


@isolated
async def test_a_writer_notices_that_its_first_segment_is_gone(root, options):
    async with SessionPersistence(root, **options) as store:
        log = await writer(store)
        first = segment_of(root)
        await put(log, Binary(os.urandom(17 * MIB)))
        await put(log)
        assert len(list(first.parent.iterdir())) == 2
        first.unlink()
        await log.append(events(3, 4))
        await assert_lost(log)


@isolated
async def test_a_writer_that_lost_its_lock_leaves_its_successor_alone(root, options):
    async with SessionPersistence(root, **options) as store:
        old = await writer(store)
        (root / "locks").unlink()
        async with SessionPersistence(root, **options) as rival:
            new = await rival.open("s", "write")
            await put(new, "new")
            await old.append(events(1, 5, "old"))
            await assert_lost(old)
            await put(new, "new")
        async with await store.open("s", "write") as log:
            await put(log)
    assert await stored(root) == events(0, 1) + events(1, 3, "new") + events(3, 4)


@pytest.mark.parametrize("how", ["forked", "reopened"])
@isolated
async def test_closing_an_untouched_handle_that_lost_its_lock_writes_nothing(root, options, how):
    async with SessionPersistence(root, **options) as store:
        await (await writer(store, "parent")).close()
        old = await store.fork("parent", new_header("s"))
        if how == "reopened":
            await old.close()
            old = await store.open("s", "write")
        (root / "locks").unlink()
        async with SessionPersistence(root, **options) as rival:
            await put(new := await rival.open("s", "write"))
            await put(new)
        await failure_of(old.close())
    assert await stored(root) == events(0, 3)


@isolated
async def test_a_store_that_was_removed_can_be_written_again(root, options):
    async with SessionPersistence(root, **options) as store:
        old = await writer(store, count=3)
        shutil.rmtree(root)
        new = await writer(store)
        await assert_lost(old)
        await put(new)
    assert await stored(root) == events(0, 2)


@pytest.mark.parametrize("removed", ["journals/*", "journals"])
@isolated
async def test_no_flush_rests_on_a_journal_that_was_removed(root, native_options, tap, removed):
    async with tap.store(root, native_options) as store:
        logs = [await writer(store, f"s{n}") for n in range(8)]
        while not any(root.glob("journals/*")):
            await asyncio.gather(*map(put, logs))
        for path in list(root.glob(removed)):
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
        with tap.watch("sync", "*.seg") as direct:
            await put(logs[0])
        assert str(segment_of(root, "s0")) in {call.path for call in direct.hits}
        await asyncio.gather(*map(put, logs))
        for log in logs:
            assert await stored(root, log.id) == events(0, log.next_seq)


async def write_attempts(store):
    revision = (await store.stat("s")).revision
    calls = [
        store.create(new_header("new")),
        store.open("s", "write"),
        store.fork("s", new_header("new")),
        store.replace("s", [], revision=revision),
        store.delete("s"),
    ]
    return {(await failure_of(call)).errno for call in calls}


@pytest.fixture
def existing(root):
    async def make():
        async with SessionPersistence(root) as store:
            await writer(store)

    asyncio.run(make())
    return root


@pytest.mark.parametrize("magic", [0x6969, 0xFF534D42, 0xFE534D42], ids=["NFS", "CIFS", "SMB2"])
@isolated
async def test_a_network_file_system_is_read_but_never_written(existing, options, tap, magic):
    tap.on("statfs", "*", lambda call: call.claim_filesystem(magic))
    changes = tap.watch("write truncate rename")
    async with tap.store(existing, options) as store:
        assert await write_attempts(store) == {errno.ENOTSUP}
        assert "network" in str(await failure_of(store.open("s", "write")))
    assert await stored(existing) == events(0, 1)
    assert not changes.hits


@pytest.mark.parametrize(("magic", "name"), [(0x65735546, "fuse"), (0x01021997, "9p")])
@isolated
async def test_a_relayed_file_system_draws_one_warning(root, options, tap, caplog, magic, name):
    tap.on("statfs", "*", lambda call: call.claim_filesystem(magic))
    async with tap.store(root, options) as store:
        await writer(store, "a")
        await writer(store, "b")
    assert [name in message.lower() for message in caplog.messages] == [True]


@pytest.mark.parametrize("granted", [0, 1], ids=["from the start", "later"])
@isolated
async def test_nothing_is_written_where_locks_fail(existing, options, tap, granted):
    async with tap.store(existing, options) as store:
        with (
            tap.fail("lock", "*", errno.ENOLCK, after=granted),
            tap.watch("write truncate rename") as changes,
        ):
            assert await write_attempts(store) == {errno.ENOLCK}
        assert not changes.hits
        async with await store.open("s", "write") as log:
            await put(log)
    assert await stored(existing) == events(0, 2)
