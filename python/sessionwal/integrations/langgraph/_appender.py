"""Stores records, with one claim and one sync for those of a thread that arrive together."""

import asyncio
from collections.abc import Awaitable, Hashable

from sessionwal import SessionEvent, SessionHandle

from .._log import Log, new_event
from .._turns import refuse_deadlock
from .._views import Views
from ._records import Record
from ._thread import SUMMARY_PERIOD, Thread

_Riders = list[tuple[Record, asyncio.Future[bool]]]
"""Records that go with another caller's write, which tells each whether it was stored."""


class Appender:
    """LangGraph saves a step's writes and its checkpoint at the same time."""

    def __init__(self, threads: Views[Thread]) -> None:
        self._threads = threads
        self._boarding: dict[Hashable, _Riders] = {}

    async def append(self, log: Log, record: Record) -> None:
        loop = asyncio.get_running_loop()
        # A rider whose carrier failed or was cancelled tries again. A repeated record is harmless.
        while (riders := self._boarding.get((loop, log.id))) is not None:
            refuse_deadlock(log.line)
            riders.append((record, stored := loop.create_future()))
            if await stored:
                return
        await self._carry(log, record, (loop, log.id))

    async def _carry(self, log: Log, record: Record, key: Hashable) -> None:
        riders = self._boarding[key] = []

        def depart(writer: SessionHandle) -> Awaitable[None]:
            del self._boarding[key]
            others = [other for other, stored in riders if not stored.cancelled()]
            return self._write(log, writer, [record, *others])

        succeeded = False
        try:
            await log.write(depart)
            succeeded = True
        finally:
            if self._boarding.get(key) is riders:
                del self._boarding[key]
            for _, stored in riders:
                if not stored.done():
                    stored.set_result(succeeded)

    async def _write(self, log: Log, writer: SessionHandle, records: list[Record]) -> None:
        async def extend(thread: Thread) -> list[SessionEvent]:
            return [event for record in records for event in await thread.extend(record)]

        first = writer.next_seq
        ends_period = first % SUMMARY_PERIOD + len(records) >= SUMMARY_PERIOD
        if ends_period or any(record.needs_blobs() for record in records):
            await self._threads.write(log, extend, writer)
        else:
            await writer.append(
                [
                    new_event(each.kind, seq, each.to_data())
                    for seq, each in enumerate(records, first)
                ]
            )
