"""Wrong calls on a store. `raises` checks the fields and pickling of every error in the suite."""

from typing import Any

from sessionwal import SessionPersistenceNotFoundError, new_header

from .._expect import raises, same
from .._rig import Call, Rig, events, listed, read


async def opening_an_absent_session_is_not_found(rig: Rig) -> None:
    for _ in "empty storage", "storage with a session":
        for access in "read", "write":
            with raises(SessionPersistenceNotFoundError, "absent", session_id="absent"):
                await rig.store.open("absent", access, wait=rig.patience)
        await rig.stored(new_header()["id"], 1)
    same(await listed(rig.other, prefix="absent"), [])
    await rig.other.create(new_header("absent"))


async def a_session_id_must_be_a_string(rig: Rig) -> None:
    bad: Any
    for bad in None, 7, b"s":
        for call in (
            rig.store.stat,
            rig.store.delete,
            lambda value: rig.store.open(value, "read"),
            lambda value: rig.store.open(value, "write"),
            lambda value: rig.store.fork(value, new_header()),
            lambda value: rig.store.replace(value, [], revision=""),
        ):
            with raises(TypeError):
                await call(bad)


async def a_bad_argument_changes_nothing(rig: Rig) -> None:
    await rig.stored("s", 2)
    store = rig.store
    snapshot = await store.stat("s")
    revision = snapshot.revision
    call: Call
    for call in (
        lambda: store.open("s", "append"),
        lambda: store.open("s", "write", wait=-1),
        lambda: store.open("s", "write", wait=float("nan")),
        lambda: store.open("s", "write", wait="1"),
        lambda: store.delete("s", wait=-1),
        lambda: store.replace("s", [], revision=None),
        lambda: store.replace("s", [], revision=revision, wait=-1),
        lambda: store.list(limit=-1),
        lambda: store.list(limit=1.5),
        lambda: store.list(prefix=None),
        lambda: store.list(after="s"),
        lambda: store.list(on_error="raise"),
        lambda: store.open("s", "write", dated_as=0),
        lambda: store.open("s", "read", dated_as=snapshot),
        lambda: store.replace("s", [], revision=revision, dated_as=0),
        lambda: store.prune(older_than=-1),
        lambda: store.prune(older_than=float("nan")),
        lambda: store.prune(older_than="30d"),
        lambda: store.prune(max_bytes=-1),
        lambda: store.prune(max_bytes=False),
    ):
        with raises((TypeError, ValueError)):
            await call()
    same(await read(rig.other, "s"), events(0, 2))
    await rig.other.open("s", "write")
