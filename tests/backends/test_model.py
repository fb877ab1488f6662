"""Both backends and a model in memory go through the same calls, and must give the same answers.

There are two stores. At every reopen they swap backends, so each reads what the other wrote.
"""

import asyncio
import itertools
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from sessionwal import (
    SessionAlreadyExistsError,
    SessionAlreadyOwnedError,
    SessionHandleClosedError,
    SessionPersistence,
    SessionPersistenceError,
    SessionPersistenceNotFoundError,
    SessionReadOnlyError,
    SessionSequenceError,
    new_header,
)
from tests.backends.helpers import NATIVE, PURE

ids = st.sampled_from(["b", "a", "b", "a", "A", "a/\ud83d"])
counts = st.integers(0, 8)
picks = st.integers(0, 50)
# An event of 70,000 bytes shares a frame with no other like it, so these batches have parts.
sizes = st.lists(st.sampled_from([0, 10, 600, 70_000]), max_size=4)


@dataclass(eq=False)
class Session:
    header: dict
    inherited: int
    events: list
    updated: int
    touched: bool = True
    owned: bool = False


@dataclass
class Handle:
    session: Session
    writes: bool
    real: list
    closed: bool = False
    id: str = field(init=False)

    def __post_init__(self):
        self.id = self.session.header["id"]


class Backends(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.runner = asyncio.Runner()
        self.clock = itertools.count()
        self.backends = [NATIVE, PURE]
        self.sessions = {}
        self.handles = []
        self.revisions = {}
        self.open_stores()

    def open_stores(self):
        self.stores = [
            SessionPersistence(Path(self.folder.name, str(index)), **options)
            for index, options in enumerate(self.backends)
        ]

    def teardown(self):
        self.each(self.stores, lambda store: store.close())
        self.runner.close()
        self.folder.cleanup()

    def each(self, targets, call, error=None):
        """The results of a call on each target. It must raise `error` if that is given."""
        results = []
        for target in targets:
            try:
                results.append(self.runner.run(call(target)))
            except (SessionPersistenceError, ValueError) as raised:
                if type(raised) is not error:
                    raise
            else:
                assert error is None
        return results

    def batch(self, first_seq, sizes):
        tag = next(self.clock)
        return [
            {"type": "t", "seq": seq, "data": [tag, "x" * size]}
            for seq, size in enumerate(sizes, first_seq)
        ]

    def adopt(self, session, writes, real):
        session.owned |= writes
        self.sessions[session.header["id"]] = session
        self.handles.append(Handle(session, writes, real))
        for handle in real:
            assert handle.header == session.header
            assert handle.inherited_event_count == session.inherited

    def pick(self, index, *, writer=False):
        """Mostly a handle that can do the job, and sometimes any."""
        able = [h for h in self.handles if not h.closed and (h.writes or not writer)]
        pool = able if able and index % 8 != 7 else self.handles
        return pool[index % len(pool)]

    def by_recency(self):
        return sorted(self.sessions, key=lambda name: -self.sessions[name].updated)

    @initialize(sizes=sizes)
    def begin(self, sizes):
        """One open session and one closed fork, so that most calls have something to act on."""
        self.create("a", None)
        self.append(0, [10, 10, *sizes], False)
        self.fork("a", "b", None)
        self.close(1)

    @rule(name=ids, inherited=st.none() | counts)
    def create(self, name, inherited):
        header = new_header(name, isSeeded=inherited is not None)
        error = SessionAlreadyExistsError if name in self.sessions else None
        real = self.each(
            self.stores, lambda store: store.create(header, inherited_event_count=inherited), error
        )
        if real:
            self.adopt(Session(header, inherited or 0, [], next(self.clock), False), True, real)

    @rule(name=ids, access=st.sampled_from(["read", "write", "create"]))
    def open(self, name, access):
        session, writes, error = self.sessions.get(name), access != "read", None
        header = new_header(name) if access == "create" else None
        if session is None and header is None:
            error = SessionPersistenceNotFoundError
        elif session and session.owned and writes:
            error = SessionAlreadyOwnedError
        mode = "write" if writes else "read"
        if real := self.each(self.stores, lambda s: s.open(name, mode, create=header), error):
            self.adopt(session or Session(header, 0, [], next(self.clock), False), writes, real)

    @rule(parent_name=ids, name=ids, at=st.none() | counts)
    def fork(self, parent_name, name, at):
        parent, header, error = self.sessions.get(parent_name), new_header(name), None
        if parent is None:
            error = SessionPersistenceNotFoundError
        elif (at or 0) > len(parent.events):
            error = ValueError
        elif name in self.sessions:
            error = SessionAlreadyExistsError
        if real := self.each(self.stores, lambda s: s.fork(parent_name, header, at=at), error):
            header |= {"isSeeded": True, "parentSession": parent_name}
            kept = parent.events[:at]
            self.adopt(Session(header, len(kept), kept, next(self.clock)), True, real)

    def refusal_to_write(self, handle):
        if handle.closed:
            return SessionHandleClosedError
        return None if handle.writes else SessionReadOnlyError

    @precondition(lambda self: self.handles)
    @rule(index=picks, sizes=sizes, gap=st.sampled_from([False, False, False, True]))
    def append(self, index, sizes, gap):
        handle = self.pick(index, writer=True)
        batch = self.batch(len(handle.session.events) + gap, sizes)
        error = self.refusal_to_write(handle) or (SessionSequenceError if gap and batch else None)
        if self.each(handle.real, lambda log: log.append(batch), error) and batch:
            handle.session.events += batch
            handle.session.updated, handle.session.touched = next(self.clock), True

    @precondition(lambda self: self.handles)
    @rule(index=picks)
    def flush(self, index):
        handle = self.pick(index, writer=True)
        if self.each(handle.real, lambda log: log.flush(), self.refusal_to_write(handle)):
            handle.session.touched = True

    @rule()
    def flush_all(self):
        self.each(self.stores, lambda store: store.flush())
        for session in self.sessions.values():
            session.touched = True

    @precondition(lambda self: self.handles)
    @rule(index=picks, offset=counts, length=st.none() | counts)
    def read(self, index, offset, length):
        self.check_reads(self.pick(index), offset, length)

    @precondition(lambda self: self.handles)
    @rule(index=picks, batches=st.lists(sizes, min_size=2, max_size=3), flush=st.booleans())
    def converse(self, index, batches, flush):
        """A handle comes to have seen a prefix that ends inside a frame, or inside the queue."""
        for batch in batches:
            self.check_reads(self.pick(index, writer=True), 0, 1)
            self.append(index, batch, False)
        if flush:
            self.flush(index)
        self.check_reads(self.pick(index, writer=True), 1, None)

    def check_reads(self, handle, offset, length):
        error = None
        if handle.closed:
            error = SessionHandleClosedError
        elif self.sessions.get(handle.id) is not handle.session:
            error = SessionPersistenceNotFoundError
        log = handle.session.events

        async def iterate(real):
            return [event async for event in real.events(offset)]

        for result in self.each(handle.real, lambda real: real.read(offset, length), error):
            assert result.events == log[offset:][:length]
        for result in self.each(handle.real, lambda real: real.tail(offset), error):
            assert result.events == log[max(len(log) - offset, 0) :]
        for result in self.each(handle.real, iterate, error):
            assert result == log[offset:]

    @precondition(lambda self: self.handles)
    @rule(index=picks)
    def close(self, index):
        handle = self.pick(index, writer=True)
        self.each(handle.real, lambda log: log.close())
        self.note_closed(handle)

    def note_closed(self, handle):
        if handle.writes and not handle.closed:
            handle.session.owned = False
            if not handle.session.touched:
                del self.sessions[handle.id]
        handle.closed = True

    @rule()
    def reopen_with_the_other_backend(self):
        self.each(self.stores, lambda store: store.close())
        for handle in self.handles:
            self.note_closed(handle)
        self.backends.reverse()
        self.open_stores()

    def refusal_to_change(self, name):
        owned = name in self.sessions and self.sessions[name].owned
        return SessionAlreadyOwnedError if owned else None

    @rule(name=ids)
    def delete(self, name):
        if found := self.each(self.stores, lambda s: s.delete(name), self.refusal_to_change(name)):
            assert found == [self.sessions.pop(name, None) is not None] * 2

    @rule(name=ids, sizes=sizes, keep=counts, stale=st.sampled_from([False, False, True]))
    def replace(self, name, sizes, keep, stale):
        old = self.sessions.get(name)
        batch = old.events[:keep] if old else []
        batch += self.batch(len(batch), sizes)
        if old:
            self.open(name, "read")

        async def call(store):
            revision = "1-0-0" if stale or not old else (await store.stat(name)).revision
            return await store.replace(name, batch, revision=revision)

        if done := self.each(self.stores, call, self.refusal_to_change(name)):
            assert done == [bool(old) and not stale] * 2
        if any(done):
            inherited = min(old.inherited, len(batch))
            self.sessions[name] = Session(old.header, inherited, batch, next(self.clock))
            self.check_reads(self.handles[-1], 0, None)
            self.open(name, "read")

    @rule(dry_run=st.sampled_from([True, True, False]))
    def prune(self, dry_run):
        idle = [name for name in reversed(self.by_recency()) if not self.sessions[name].owned]
        for pruned in self.each(self.stores, lambda s: s.prune(max_bytes=0, dry_run=dry_run)):
            assert [snapshot.header["id"] for snapshot in pruned] == idle
        for name in () if dry_run else idle:
            del self.sessions[name]

    @rule(prefix=st.sampled_from(["", "a", "a/", "A", "c"]), limit=st.integers(1, 3))
    def list_in_pages(self, prefix, limit):
        async def call(store):
            found = []
            while page := await store.list(prefix=prefix, limit=limit, after=(found or [None])[-1]):
                assert len(page) <= limit
                found += page
            return [snapshot.header["id"] for snapshot in found]

        wanted = [name for name in self.by_recency() if name.startswith(prefix)]
        assert self.each(self.stores, call) == [wanted, wanted]

    @invariant()
    def snapshots_agree(self):
        sessions = [self.sessions[name] for name in self.by_recency()]
        listings = self.each(self.stores, lambda store: store.list())
        for listed in listings:
            assert [(s.header, s.event_count) for s in listed] == [
                (session.header, len(session.events)) for session in sessions
            ]
        for session, *snapshots in zip(sessions, *listings, strict=True):
            revisions = [snapshot.revision for snapshot in snapshots]
            stats = self.each(self.stores, lambda s, name=session.header["id"]: s.stat(name))
            assert [snapshot.revision for snapshot in stats] == revisions
            # But for the identity, which is random, a revision comes from the events alone.
            assert len({revision.partition("-")[2] for revision in revisions}) == 1
            assert self.revisions.setdefault((session, len(session.events)), revisions) == revisions
        assert len({revisions[0] for revisions in self.revisions.values()}) == len(self.revisions)
        for handle in self.handles:
            if handle.writes and not handle.closed:
                assert [log.next_seq for log in handle.real] == [len(handle.session.events)] * 2


TestBackends = Backends.TestCase
TestBackends.settings = settings(
    max_examples=50, stateful_step_count=30, derandomize=True, deadline=None, database=None
)
