"""Delete, replace and fork. Each takes a claim, and does its work beside the rounds.

They block, so they run on a thread. New rows are staged in pieces, and one statement swaps them in.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future

from .. import _errors
from .._engine import Info, NewSession, Position, replaced_at
from .claim import Claim, Must, Request, empty_session
from .committer import Committer
from .connection import Parameter
from .database import Database
from .ledger import LEASE_ENDED, Ledger
from .reading import Log
from .rows import SHARE_BYTES, Row, columns, grouped, head_fields, in_parts, merged, split
from .writer import Writer


class Rewriter:
    def __init__(self, database: Database, ledger: Ledger, committer: Committer) -> None:
        self._database = database
        self._ledger = ledger
        self._committer = committer

    def delete(self, session_id: str, seen: Position | None) -> bool:
        with self._existing(session_id, seen, even_if_damaged=True) as claim:
            if claim is not None:
                self._call("swap", claim, [], claim.stored_bytes)
            return claim is not None

    def replace(
        self, session_id: str, seen: Position, events: bytes, count: int, date_us: int | None
    ) -> bool:
        with self._existing(session_id, seen, even_if_damaged=False) as claim:
            if claim is not None:
                old = claim.opened
                new = NewSession(session_id, old.header, min(old.inherited, count))
                empty = empty_session(new)._replace(updated_us=replaced_at(old.updated_us, date_us))
                self._rebuild(claim, empty, split(events, count, 0, 0))
            return claim is not None

    def fork(self, parent_id: str, seen: Position, new: NewSession) -> Writer:
        writer = self._claim(Request(new.id, Must.BE_ABSENT, new, Future(), is_hidden=True))
        try:
            parent = Log(self._database, self._ledger, parent_id, seen)
            rows = merged(_rows_before(parent, new.inherited))
            info = self._rebuild(writer.claim, empty_session(new), rows)
        except BaseException:
            self._release(writer)
            raise
        with self._ledger:
            writer.claim.start_at(info, exists=True)
            writer.claim.is_hidden = False
        return writer

    @contextlib.contextmanager
    def _existing(
        self, session_id: str, seen: Position | None, *, even_if_damaged: bool
    ) -> Iterator[Claim | None]:
        """Hold the claim on a session. Gives `None` if it is absent, or has moved from `seen`."""
        try:
            writer = self._claim(Request(session_id, Must.EXIST, None, Future(), even_if_damaged))
        except _errors.SessionPersistenceNotFoundError:
            yield None
            return
        try:
            yield writer.claim if seen in (None, writer.info.position) else None
        finally:
            self._release(writer)

    def _claim(self, request: Request) -> Writer:
        self._committer.request(request)
        writer: Writer = request.waiter.result()
        return writer

    def _release(self, writer: Writer) -> None:
        """A failure here undoes nothing, and the claim ends with its lease at the latest."""
        released: Future[None] = Future()
        with self._ledger:
            self._ledger.close(writer.claim, released)
        released.exception()

    def _rebuild(self, claim: Claim, info: Info, rows: Iterable[Row]) -> Info:
        """Store the empty session `info` with these rows."""
        for group in grouped(in_parts(rows), SHARE_BYTES):
            size_bytes = sum(len(row.data) for row in group)
            self._call("stage", claim, columns(group, 6), size_bytes)
            position = Position(info.position.identity, group[-1].end, group[-1].digest)
            info = info._replace(position=position, size_bytes=info.size_bytes + size_bytes)
        fields = *head_fields(info), *info.position, info.size_bytes, info.updated_us
        self._call("swap", claim, fields, claim.stored_bytes + info.size_bytes)
        return info

    def _call(self, name: str, claim: Claim, fields: Sequence[Parameter], work_bytes: int) -> None:
        parameters = [claim.lease.number, claim.key, claim.token, *fields]
        (owned,) = self._database.patiently(
            lambda: self._database.call(name, parameters, work_bytes)
        )
        if not owned:
            raise _errors.ownership_lost(claim.id, LEASE_ENDED)


def _rows_before(log: Log, stop: int) -> Iterator[Row]:
    seq = 0
    while seq < stop:
        rows = log.rows(seq, stop, SHARE_BYTES)
        yield from rows
        seq = rows[-1].end
