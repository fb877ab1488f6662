"""A JSONL file for each session."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import orjson


def lines(events):
    return b"".join([orjson.dumps(event, option=orjson.OPT_APPEND_NEWLINE) for event in events])


def _append(descriptor, data):
    os.write(descriptor, data)
    os.fdatasync(descriptor)


class Floor:
    """A bare write and fdatasync that blocks the loop: what the disk charges one writer."""

    def __init__(self, folder):
        self._folder = folder

    async def start(self, sessions):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self._files = [os.open(self._path(session), flags, 0o600) for session in range(sessions)]

    async def write(self, session, seq, events):
        _append(self._files[session], lines(events))

    async def close(self):
        for descriptor in self._files:
            os.close(descriptor)

    async def read_back(self, sessions):
        for session in range(sessions):
            yield list(map(orjson.loads, self._path(session).read_bytes().splitlines()))

    def _path(self, session):
        return self._folder / f"{session}.jsonl"


class Jsonl(Floor):
    """The files stay open, and a write with its fdatasync is one job for a thread pool."""

    def __init__(self, folder, *, threads):
        super().__init__(folder)
        self._pool = ThreadPoolExecutor(threads)

    async def start(self, sessions):
        await super().start(sessions)
        self._submit = asyncio.get_running_loop().run_in_executor

    def write(self, session, seq, events):
        return self._submit(self._pool, _append, self._files[session], lines(events))

    async def close(self):
        self._pool.shutdown()
        await super().close()
