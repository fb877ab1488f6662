"""A store's database: its connections, its tables, and patience with a server that is away."""

import contextlib
import copy
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

from .. import _errors
from .connection import Connection, Parameter, TablesMissingError
from .settings import Settings

T = TypeVar("T")

FORMAT_VERSION = 1

_PAUSE_SECONDS_MIN = 0.01
_PAUSE_SECONDS_MAX = 0.25
_SLOW_SERVER_BYTES_PER_SECOND = 8 << 20


@cache
def procedure(name: str, parameter_count: int) -> bytes:
    places = ", ".join(f"${number}" for number in range(1, parameter_count + 1))
    return f"CALL sessionwal_{name}({places})".encode()


class Database:
    """A thread uses one connection at a time, so there are never more connections than threads."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._open: set[Connection] = set()
        self._idle: list[Connection] = []
        self._lock = threading.Lock()
        self._has_tables = False
        self._was_reached = False
        self._outage: tuple[float, ConnectionError] | None = None

    def query(self, statement: bytes, *parameters: Parameter) -> list[Any]:
        """The rows of a statement that only reads. A store with no tables has none."""
        return self.patiently(lambda: self._execute(statement, parameters, 0, create=False))

    def call(self, name: str, parameters: Sequence[Parameter], work_bytes: int) -> Any:
        """One attempt at a procedure. After any failure it may have committed, or may yet."""
        statement = procedure(name, len(parameters))
        extra_seconds = work_bytes / _SLOW_SERVER_BYTES_PER_SECOND
        return self._execute(statement, parameters, extra_seconds, create=True)[0]

    def patiently(self, attempt: Callable[[], T]) -> T:
        """Repeat `attempt` through a restart or a lost connection, until the timeout.

        A server that has never been reached gets one attempt: the URL is more likely wrong.
        """
        deadline = time.monotonic() + self.settings.timeout_seconds
        pause = 0.0
        while True:
            try:
                return attempt()
            except ConnectionError as error:
                if not self._was_reached or time.monotonic() + pause >= deadline:
                    self._outage = time.monotonic(), copy.copy(error)
                    raise
            time.sleep(pause)
            pause = min(max(pause * 2, _PAUSE_SECONDS_MIN), _PAUSE_SECONDS_MAX)

    def check_reachable(self, since: float) -> None:
        """Fail work that was queued during an outage, or each job would add its own timeout."""
        outage = self._outage
        if outage is not None and outage[0] > since:
            raise copy.copy(outage[1])

    def close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            self._close(connection)

    def abandon(self) -> None:
        for connection in self._open:
            connection.abandon()

    def _execute(
        self, statement: bytes, parameters: Sequence[Parameter], seconds: float, *, create: bool
    ) -> list[Any]:
        if self._has_tables:
            with contextlib.suppress(TablesMissingError), self._connection() as connection:
                return connection.execute(statement, parameters, seconds)
            self._has_tables = False  # They were dropped, or a newer build has changed them.
        with self._connection() as connection:
            if not self._find_tables(connection):
                if not create:
                    return []
                self._create_tables(connection)
            return connection.execute(statement, parameters, seconds)

    def _find_tables(self, connection: Connection) -> bool:
        if connection.execute(b"SELECT to_regclass('sessionwal_format')", None) == [(None,)]:
            return False
        [(version,)] = connection.execute(b"SELECT max(version) FROM sessionwal_format", None)
        if version is not None and version > FORMAT_VERSION:
            raise _errors.newer_format(self.settings.place, version)
        if version != FORMAT_VERSION:
            raise _errors.SessionFormatUnsupportedError(
                f"the table sessionwal_format of {self.settings.place!r} names no known format"
            )
        self._has_tables = True
        return True

    def _create_tables(self, connection: Connection) -> None:
        folder = files(__package__)
        script = (folder / "schema.sql").read_bytes() + (folder / "routines.sql").read_bytes()
        try:
            connection.execute(script, None)
        except OSError as error:
            if isinstance(error, ConnectionError) or not self._find_tables(connection):
                raise

    @contextlib.contextmanager
    def _connection(self) -> Iterator[Connection]:
        with self._lock:
            connection = self._idle.pop() if self._idle else None
        if connection is None:
            connection = Connection(self.settings)
            self._open.add(connection)
            self._was_reached = True
        try:
            yield connection
        except BaseException as error:
            # Also after a refusal: a new connection may find the primary after a failover.
            self._close(connection)
            if isinstance(error, ConnectionError):
                self.close_idle()  # They have probably met the same end.
            raise
        with self._lock:
            self._idle.append(connection)

    def _close(self, connection: Connection) -> None:
        self._open.discard(connection)
        connection.close()
