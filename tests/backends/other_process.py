"""A store driven by JSON lines. It answers each call with its result, or its error's name."""

import asyncio
import json
import os
import signal
import sys

from sessionwal import SessionPersistence, SessionPersistenceError, new_header
from tests.backends.helpers import events, read_all


class Calls:
    def __init__(self, store):
        self._store = store
        self._logs = {}

    async def create(self, session_id):
        self._logs[session_id] = await self._store.create(new_header(session_id))

    async def open(self, session_id):
        self._logs[session_id] = await self._store.open(session_id, "write")

    async def close(self, session_id):
        await self._logs.pop(session_id).close()

    async def read(self, session_id):
        return await read_all(self._store, session_id)

    async def shorten(self, session_id, length):
        """Replace the log by one of `length` events, then by ever shorter ones, down to one."""
        for count in range(length, 0, -1):
            revision = (await self._store.stat(session_id)).revision
            await self._store.replace(session_id, events(0, count), revision=revision)

    async def rounds(self, count):
        """Append one event to every open session and flush them together, `count` times."""
        for _ in range(count):
            for log in self._logs.values():
                await log.append(events(log.next_seq, log.next_seq + 1))
            await self._store.flush()

    async def rounds_then_die(self, count):
        """With no pause in which a checkpoint could remove the journal."""
        await self.rounds(count)
        print("null", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


async def main(root, options):
    async with SessionPersistence(root, **json.loads(options)) as store:
        calls = Calls(store)
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            try:
                answer = await getattr(calls, name)(*arguments)
            except SessionPersistenceError as error:
                answer = type(error).__name__
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
