"""`Log`: one log of the harness, read as a header and batches of logical events."""

import codecs
import json
import math
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Self

from sessionwal import (
    SessionEvent,
    SessionFormatUnsupportedError,
    SessionHeader,
    SessionPersistenceCorruptionError,
)

from . import _headers, _rows
from ._content import Content, Line
from ._shapes import COUNT, Misfit

BATCH_BYTES = 1 << 20

# Packed rows and ranges are far larger in memory than in the file.
_BYTES_PER_EVENT = 100
_BYTES_PER_SOURCE = 4


def open_log(path: str | os.PathLike[str]) -> "Log":
    """Open a log of format 0 to 4, zstd or plain, and read its header. Never changes the file."""
    path = Path(path)
    if path.is_dir():
        os.scandir(path).close()  # `find_logs` gives a folder that it cannot list, for this error.
    if not stat.S_ISREG(path.stat().st_mode):
        raise SessionFormatUnsupportedError(f"{str(path)!r} is no regular file")
    file = path.open("rb")
    try:
        return Log(path, file)
    except BaseException:
        file.close()
        raise


class Log:
    """An open log. Iterate over it, once, for its batches of events.

    A batch is one zstd frame, which the harness appended and synced in one go, or one line of a
    plain log. A frame of over a megabyte comes in several batches. A torn tail ends the
    iteration. Damage raises `SessionPersistenceCorruptionError`, after the events before it.
    """

    header: SessionHeader
    """As a store takes it: without `type`, and with `isSeeded` in every format."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path = path
        self.event_count = 0
        """How many events have been read."""
        self._file = file
        self._content = Content(file)
        self._lines = self._content.lines()
        self._line_number = 1
        try:
            self.header, seed_length = _headers.from_row(self._first_row())
        except Misfit as misfit:
            raise self._damage(None, misfit) from None
        self._lineage = _headers.Lineage(self.header, seed_length)

    @property
    def torn_at(self) -> int | None:
        """After the last batch: the offset of the write that never finished, if there is one."""
        return self._content.torn_at

    @property
    def inherited_event_count(self) -> int:
        """After the last batch: how many leading events came from the parent session."""
        try:
            return self._lineage.inherited()
        except Misfit as misfit:
            raise self._damage(self.header["id"], misfit) from None

    @property
    def fraction_read(self) -> float:
        return self._content.offset / self._content.size_bytes

    def __iter__(self) -> Iterator[list[SessionEvent]]:
        return (batch for batch in self._batches(as_written=True) if batch)

    def large_batches(self) -> Iterator[list[SessionEvent]]:
        """The same events as iteration gives, in batches of about a megabyte."""
        return (batch for batch in self._batches(as_written=False) if batch)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _batches(self, *, as_written: bool) -> Iterator[list[SessionEvent]]:
        batch: list[SessionEvent] = []
        size_bytes = 0
        try:
            for line in self._lines:
                events = self._events_of(line)
                self._line_number += 1
                batch += events
                size_bytes += len(line.data) + sum(map(_unpacked_bytes, events))
                if size_bytes >= BATCH_BYTES or (as_written and line.ends_batch):
                    yield batch
                    batch, size_bytes = [], 0
        except Misfit as misfit:
            yield batch
            raise self._damage(self.header["id"], misfit) from None
        yield batch

    def _events_of(self, line: Line) -> list[SessionEvent]:
        if _is_blank(line.data):
            return []
        try:
            row = _parse(line.data)
        except _Unparsable:
            if not line.may_be_torn:
                raise
            self._content.torn_at = self._content.offset
            return []
        events = _rows.from_row(row, self.header["version"], self.event_count)
        for event in events:
            self._lineage.see(event)
        self.event_count += len(events)
        return events

    def _first_row(self) -> dict[str, Any]:
        for line in self._lines:
            if line.data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                self._refuse("is UTF-16; save it as UTF-8")
            if not _is_blank(data := line.data.removeprefix(codecs.BOM_UTF8)):
                break
            self._line_number += 1
        else:
            raise Misfit("it has no header")
        try:
            row = _parse(data)
        except _Unparsable:
            if b"}\r{" in data:
                self._refuse("ends its lines with CR alone; save it with LF or CRLF")
            self._refuse("is no harness log: it must be UTF-8, with one JSON object on each line")
        if type(row) is not dict or row.get("type") != "session":
            self._refuse('is no harness log: its first line is no header of type "session"')
        if COUNT.fits(row.get("version")) and row["version"] > _headers.VERSION_MAX:
            self._refuse(f"has format {row['version']}, newer than {_headers.VERSION_MAX}")
        self._line_number += 1
        return row

    def _refuse(self, reason: str) -> NoReturn:
        raise SessionFormatUnsupportedError(f"{str(self.path)!r} {reason}") from None

    def _damage(self, session_id: str | None, misfit: Misfit) -> SessionPersistenceCorruptionError:
        path, offset, seq = str(self.path), self._content.offset, self.event_count
        place = "its header" if session_id is None else f"line {self._line_number}, seq {seq}"
        return SessionPersistenceCorruptionError(
            f"{path!r} is damaged at {place}, offset {offset}: {misfit}",
            session_id,
            path=path,
            offset=offset,
            seq=seq,
        )


class _Unparsable(Misfit):
    """What a write that stopped halfway leaves."""


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise Misfit("it has a number that is NaN or infinite")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _parse(line: bytes) -> Any:
    try:
        return _DECODER.decode(line.decode())
    except UnicodeDecodeError:
        raise _Unparsable("the line is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise _Unparsable(f"the line is not JSON at column {error.pos + 1}") from None
    except ValueError:
        raise Misfit("it has an integer that is too long to read") from None
    except RecursionError:
        raise Misfit("it is nested too deep") from None


def _is_blank(line: bytes) -> bool:
    return not line or line.isspace()


def _unpacked_bytes(event: SessionEvent) -> int:
    return _BYTES_PER_EVENT + _BYTES_PER_SOURCE * len(event.get("sourceEventSeqs", ()))
