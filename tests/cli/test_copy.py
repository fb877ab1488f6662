import asyncio
import itertools
import marshal
import shutil
import signal
import sys
import time

import pytest

from sessionwal import Binary, SessionHandle
from sessionwal.cli import _swapping
from tests.cli.helpers import (
    call,
    contents,
    delete,
    event,
    events,
    files_of,
    process,
    put,
    refusal,
    replace,
    run,
    succeed,
    writer,
)
from tests.support.frames import CLOSE, Forger, flip, folder_of, frames_of, segments_of


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


def assert_mirrors(source, dest):
    """Values, their types, the order of keys, and dates."""

    def exact(location):
        return marshal.dumps([tuple(session) for session in contents(location).values()], 2)

    def dates(location):
        return [session.updated_at for session in call(location, lambda store: store.list())]

    assert contents(dest) == contents(source)
    assert exact(dest) == exact(source)
    assert dates(dest) == dates(source)


def copy(*arguments):
    return succeed("copy", *arguments, "--json").statuses


def test_a_copy_keeps_everything_and_leaves_the_source_alone(root, backup):
    put(root, "b", [event(0, [Binary(b"\0"), 2**70, -0.0, 1.0, {"\ud83d": True}])], extra={"k": 1})
    put(root, "empty")
    put(root, "a", events(5), inherited=3, parentSession="b", createdAt=12)
    before = files_of(root)
    assert copy(root, backup) == {"b": "copied", "empty": "copied", "a": "copied"}
    assert_mirrors(root, backup)
    assert files_of(root) == before


def test_a_second_run_reads_and_writes_only_what_has_changed(root, backup, monkeypatch):
    for session_id in "abc":
        put(root, session_id, events(3))
    copy(root, backup)
    put(root, "d", events(1))
    put(root, "a", events(2, 3))
    untouched, read, real = (
        files_of(segments_of(backup, "b")[0].parent),
        set(),
        SessionHandle.events,
    )
    monkeypatch.setattr(SessionHandle, "events", lambda log, *a: read.add(log.id) or real(log, *a))
    records = succeed("copy", root, backup, "--json").records
    assert [(r["id"], r["status"], r["added_count"]) for r in records] == [
        *[("b", "unchanged", 0), ("c", "unchanged", 0), ("d", "copied", 1), ("a", "extended", 2)]
    ]
    assert read == {"a", "d"}
    assert untouched == files_of(segments_of(backup, "b")[0].parent)
    assert_mirrors(root, backup)


@pytest.mark.parametrize(
    "new",
    [[event(0, True), event(1, 2)], [event(0, 1.0)], [event(0, 0), event(1, 2), event(2, 3)]],
    ids=["as long", "shorter", "longer"],
)
@pytest.mark.parametrize("in_memory_bytes", [1 << 20, 0], ids=["small", "large"])
def test_a_replaced_session_is_rewritten(root, backup, new, in_memory_bytes, monkeypatch):
    monkeypatch.setattr(_swapping, "_IN_MEMORY_BYTES_MAX", in_memory_bytes)
    put(root, "s", [event(0, 1), event(1, 2)], inherited=2)
    put(root, "other", events(1))
    copy(root, backup)
    replace(root, "s", new)
    assert copy(root, backup) == {"other": "unchanged", "s": "rewritten"}
    assert_mirrors(root, backup)


@pytest.mark.parametrize("change", [{"createdAt": 2}, {"inherited": 2}])
def test_a_recreated_session_is_rewritten_even_with_the_same_events(root, backup, change):
    put(root, "s", events(3), createdAt=1, inherited=1)
    copy(root, backup)
    delete(root, "s")
    put(root, "s", events(3), **{"createdAt": 1, "inherited": 1} | change)
    assert copy(root, backup) == {"s": "rewritten"}
    assert_mirrors(root, backup)


def test_a_deleted_session_stays_unless_asked(root, backup):
    put(root, "gone", events(1))
    put(root, "s", events(1))
    copy(root, backup)
    delete(root, "gone")
    assert "DEST keeps 1 session that SOURCE does not have" in succeed("copy", root, backup).out
    assert "gone" in contents(backup)
    assert copy(root, backup, "--delete") == {"s": "unchanged", "gone": "deleted"}
    assert_mirrors(root, backup)
    delete(root, "s")
    assert "would empty DEST" in refusal("copy", root, backup, "--delete")
    assert "s" in contents(backup)


def test_an_old_backup_does_not_undo_a_live_store(root, backup):
    for session_id in "grown", "redacted", "lost":
        put(root, session_id, events(2))
    copy(root, backup)
    put(root, "grown", events(1, 2))
    replace(root, "redacted", events(2, tag="clean"))
    delete(root, "lost")
    live = contents(root)
    outcome = run("copy", backup, root, "--json")
    assert outcome.statuses == {"grown": "failed", "redacted": "failed", "lost": "copied"}
    assert (outcome.status, outcome.err.count("--overwrite")) == (1, 2)
    assert contents(root) == contents(backup) | live
    copy(backup, root, "--overwrite")
    assert contents(root) == contents(backup)


def test_a_fresh_copy_of_an_old_backup_does_not_undo_a_live_store(root, backup, tmp_path):
    for session_id in "redacted", "recreated":
        put(root, session_id, events(2), createdAt=1)
    copy(root, backup)
    replace(root, "redacted", events(2, tag="clean"))
    put(root, "redacted", events(1, 2))
    delete(root, "recreated")
    put(root, "recreated")
    live = contents(root)
    copy(backup, offsite := tmp_path / "offsite")
    outcome = run("copy", offsite, root, "--json")
    assert outcome.statuses == {"redacted": "failed", "recreated": "failed"}
    assert (outcome.err.count("--overwrite"), contents(root)) == (2, live)
    copy(offsite, root, "--overwrite")
    assert contents(root) == contents(backup)


def test_a_fresh_copy_of_an_old_backup_does_not_undo_a_redaction(root, backup, tmp_path):
    original = events(2)
    put(root, "s", original)
    copy(root, backup)
    replace(root, "s", [one | {"data": "[redacted]"} for one in original])
    live = contents(root)
    copy(backup, offsite := tmp_path / "offsite")
    assert run("copy", offsite, root, "--json").statuses == {"s": "failed"}
    assert contents(root) == live
    assert copy(root, offsite) == {"s": "rewritten"}


@pytest.mark.parametrize("kept_count", [0, 1])
def test_an_old_backup_does_not_bring_back_events_that_were_cut_off(root, backup, kept_count):
    put(root, "s", events(2))
    copy(root, backup)
    replace(root, "s", events(kept_count))
    assert run("copy", backup, root, "--json").statuses == {"s": "failed"}
    assert contents(root)["s"].events == events(kept_count)
    copy(backup, root, "--overwrite")
    assert_mirrors(backup, root)


def test_a_redaction_counts_as_newer_on_a_host_whose_clock_is_behind(root, backup, options):
    async def redact(store):
        async with await store.open("s", "write") as log:
            await log.append(events(1, 1))
        assert (await store.stat("s")).updated_at == ahead_us // 1000
        await asyncio.to_thread(copy, root, backup)
        await store.replace("s", events(2, tag="clean"), revision=(await store.stat("s")).revision)

    ahead_us = time.time_ns() // 1000 + 600_000_000
    forger = Forger(root, "s")
    forger.events(events(1), time=ahead_us)
    forger.frame(CLOSE, time=ahead_us)
    call(root, redact, **options)
    assert run("copy", backup, root, "--json").statuses == {"s": "failed"}
    assert copy(root, backup) == {"s": "rewritten"}


def test_an_old_log_that_was_stored_just_now_does_not_undo_a_later_one(root, backup):
    old = events(2)
    put(root, "s", [one | {"time": one["time"] + 1} for one in old], createdAt=0)
    time.sleep(0.002)
    put(backup, "s", old, createdAt=0)
    live = contents(root)
    assert "ends in a later event" in run("copy", backup, root).err
    assert contents(root) == live


@pytest.mark.parametrize("frame", [0, 2], ids=["header", "event"])
def test_damage_in_the_source_is_a_failure_and_never_reaches_the_backup(root, backup, frame):
    put(root, "bad", *([one] for one in events(4)))
    copy(root, backup)
    kept = contents(backup)
    put(root, "bad", events(1, 4))
    put(root, "good", events(1))
    [segment] = segments_of(root, "bad")
    flip(segment, frames_of(segment)[frame].end - 1)
    assert "damaged" in refusal("copy", root, backup, "--delete", "--overwrite")
    assert contents(backup)["bad"] == kept["bad"]
    assert "good" in contents(backup)


@pytest.mark.parametrize("frame", [0, 1], ids=["header", "event"])
def test_a_damaged_backup_is_rewritten_when_asked(root, backup, frame):
    put(root, "s", events(4))
    copy(root, backup)
    [segment] = segments_of(backup, "s")
    flip(segment, frames_of(segment)[frame].end - 1)
    assert "is damaged in DEST" in refusal("copy", root, backup, "--reread")
    assert copy(root, backup, "--reread", "--overwrite") == {"s": "rewritten"}
    assert_mirrors(root, backup)


def test_delete_reports_a_backup_that_is_too_damaged_to_be_erased(root, backup):
    put(root, "gone", events(1))
    put(root, "s", events(1))
    copy(root, backup)
    delete(root, "gone")
    flip(segment := segments_of(backup, "gone")[0], 90)
    assert copy(root, backup) == {"s": "unchanged"}
    assert str(segment) in refusal("copy", root, backup, "--delete")


@pytest.mark.parametrize("change", ["extend", "replace", "recreate"])
def test_a_session_with_a_writer_in_the_destination_is_left_alone(root, backup, change):
    put(root, "s", events(2))
    copy(root, backup)
    before = contents(backup)
    if change == "replace":
        replace(root, "s", events(2, tag="new"))
    elif change == "recreate":
        delete(root, "s")
        put(root, "s", cwd="/new")
    else:
        put(root, "s", events(1, 2))
    with writer(backup, "s"):
        assert "already has a writer" in refusal("copy", root, backup)
    assert contents(backup) == before


def test_a_store_is_not_copied_onto_itself(root, tmp_path):
    put(root, "s")
    (tmp_path / "link").symlink_to(root)
    assert "same store" in refusal("copy", root, tmp_path / "link")


def during_the_first_append(monkeypatch, interfere):
    """Has `interfere` run as another program would, while `copy` is in the middle of a session."""
    real, todo = SessionHandle.append, [interfere]

    async def append(log, batch):
        await real(log, batch)
        if todo:
            await asyncio.to_thread(todo.pop())

    monkeypatch.setattr(SessionHandle, "append", append)


def test_events_that_arrive_during_a_run_wait_for_the_next(root, backup, monkeypatch):
    put(root, "first", events(2))
    with writer(root, "live") as append:
        append(events(2))
        put(root, "last", events(2))
        before = contents(root)
        during_the_first_append(monkeypatch, lambda: append(events(2, 2)))
        copy(root, backup)
        assert list(contents(backup).items()) == list(before.items())
        copy(root, backup)
        assert_mirrors(root, backup)


@pytest.mark.parametrize("count", [1, 40], ids=["at its end", "in its middle"])
@pytest.mark.parametrize("victim", ["first", "second"])
def test_a_session_replaced_during_a_run_is_copied_anew(root, backup, monkeypatch, victim, count):
    put(root, "first", events(count, noise=100_000))
    put(root, "second", events(2))
    during_the_first_append(monkeypatch, lambda: replace(root, victim, events(50, tag="new")))
    copy(root, backup)
    assert_mirrors(root, backup)


def test_a_session_deleted_during_its_first_copy_leaves_no_fragment(root, backup, monkeypatch):
    put(root, "s", events(40, noise=100_000))
    put(root, "other", events(1))
    during_the_first_append(monkeypatch, lambda: delete(root, "s"))
    assert copy(root, backup) == {"other": "copied"}
    assert_mirrors(root, backup)


KILLED_COPY = """
import os, signal, sys
from sessionwal import SessionHandle, SessionPersistence
from sessionwal.cli import _swapping, _versions, main

_versions._BATCH_BYTES = 100
_swapping._IN_MEMORY_BYTES_MAX = int(sys.argv[1])
steps_left = int(sys.argv[2])

def counted(real):
    async def step(self, *arguments, **options):
        global steps_left
        result = await real(self, *arguments, **options)
        if isinstance(self, SessionHandle):
            await self.flush()
        steps_left -= 1
        if not steps_left:
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    return step

SessionHandle.append = counted(SessionHandle.append)
SessionPersistence.delete = counted(SessionPersistence.delete)
SessionPersistence.replace = counted(SessionPersistence.replace)
main(["copy", *sys.argv[3:]])
"""


@pytest.mark.parametrize("change", ["replaced", "replaced and large", "recreated"])
def test_a_kill_at_any_step_leaves_the_old_or_the_new_whole(root, tmp_path, change):
    put(root, "s", events(6, tag="old"))
    copy(root, first := tmp_path / "first")
    if change == "recreated":
        delete(root, "s")
        put(root, "s", events(4, tag="new"), inherited=1)
    else:
        replace(root, "s", events(4, tag="new"))
    old, new, outcomes = contents(first), contents(root), []
    in_memory_bytes = 0 if "large" in change else 1 << 20
    for step in itertools.count(1):
        shutil.copytree(first, dest := tmp_path / f"backup-{step}")
        with process(sys.executable, "-c", KILLED_COPY, in_memory_bytes, step, root, dest) as child:
            if child.wait() == 0:
                break
            assert child.returncode == -signal.SIGKILL, child.stderr.read()
        copy(dest, restored := tmp_path / f"restored-{step}")
        outcomes.append([old, new].index(contents(restored)))
        copy(root, dest)
        assert_mirrors(root, dest)
    assert outcomes == ([1] if change == "replaced" else [0, 0, 1, 1, 1, 1])


@pytest.mark.parametrize("step", [1, 2], ids=["beside the old", "in place of the old"])
def test_rm_erases_what_a_killed_copy_had_staged(root, backup, step):
    put(root, "s", events(1, tag="old"))
    copy(root, backup)
    replace(root, "s", events(1, tag="new"))
    with process(sys.executable, "-c", KILLED_COPY, 0, step, root, backup) as child:
        assert child.wait() == -signal.SIGKILL
    left = contents(backup)
    assert (_swapping.stage_id("s") in left, "s" in left) == (True, step == 1)
    assert succeed("rm", backup, "s", "--dry-run", "--json").statuses == {"s": "would delete"}
    assert contents(backup) == left
    assert succeed("rm", backup, "s", "--json").statuses == {"s": "deleted"}
    assert contents(backup) == {}


def kill_a_copy_once_its_stage_is_whole(root, backup):
    """The backup then has the old `s`, and a stage with the new one."""
    delete(root, "s")
    put(root, "s", events(1, tag="new"), inherited=1)
    with process(sys.executable, "-c", KILLED_COPY, 0, 1, root, backup) as child:
        assert child.wait() == -signal.SIGKILL
    assert len(contents(backup)) == 2


def test_an_old_backup_does_not_undo_what_a_killed_copy_had_staged(root, backup, tmp_path):
    put(root, "s", events(2))
    copy(root, backup)
    copy(root, old := tmp_path / "old")
    kill_a_copy_once_its_stage_is_whole(root, backup)
    assert run("copy", old, backup, "--json").statuses == {"s": "failed"}
    assert_mirrors(root, backup)


def test_rm_by_a_folders_name_erases_the_stage_too(root, backup):
    put(root, "s", events(2))
    copy(root, backup)
    kill_a_copy_once_its_stage_is_whole(root, backup)
    flip(segments_of(backup, "s")[0], 80)
    succeed("rm", backup, folder_of(backup, "s").name)
    assert not any(backup.glob("sessions/*"))
