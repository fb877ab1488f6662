"""The order of a write handle's appends, also while they wait for buffer space."""

import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from . import _checks, _errors
from ._engine import Codec, Writer


@dataclass(eq=False, slots=True)
class Held:
    """A batch that has its seqs, and waits for the engine to take it."""

    data: bytes
    first_seq: int
    count: int
    accepted: bool = False
    error: Exception | None = None


class Appender:
    def __init__(self, writer: Writer, codec: Codec) -> None:
        self.next_seq = writer.info.position.length
        self.held: deque[Held] = deque()
        self._session_id = writer.info.id
        self._writer = writer
        self._codec = codec
        self._lock = threading.Lock()

    def offer(self, events: Iterable[Any]) -> Held | None:
        """Capture a batch. The caller must `wait` for the result, unless it is `None`."""
        with self._lock:
            first_seq = self.next_seq
            data, count = _checks.batch(self._codec, self._session_id, events, first_seq)
            self.next_seq += count
            try:
                if not (self.held and count) and self._writer.append(data, count, not count):
                    return None
            except Exception:
                self.next_seq = first_seq
                raise
            self.held.append(batch := Held(data, first_seq, count))
            return batch

    async def wait(self, batch: Held) -> None:
        try:
            while not batch.accepted and batch.error is None:
                await self._writer.room()
                self.admit(force=False)
        except Exception as error:
            self._withdraw(batch, error)
        except BaseException:
            self._withdraw(batch, _errors.wrong_seq(self._session_id, 0, batch.first_seq))
            raise
        if batch.error is not None:
            raise batch.error

    def admit(self, *, force: bool) -> None:
        """Hand held batches to the engine. Forcing costs no memory: they are encoded already."""
        try:
            with self._lock:
                while self.held:
                    batch = self.held[0]
                    if not self._writer.append(batch.data, batch.count, force):
                        return
                    self.held.popleft().accepted = True
        except _errors.SessionPersistenceError as error:
            self._withdraw(batch, error)

    def _withdraw(self, batch: Held, error: Exception) -> None:
        """Take back a batch that is still held, and fail later ones, which would leave a gap."""
        with self._lock:
            while not batch.accepted and batch.error is None:
                last = self.held.pop()
                last.error = error
                self.next_seq = last.first_seq
