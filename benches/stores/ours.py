"""sessionwal, through its public API."""

import asyncio

from sessionwal import SessionPersistence, new_header


class Sessionwal:
    def __init__(self, folder, **options):
        self._folder = folder
        self.store = SessionPersistence(folder, **options)

    async def start(self, sessions):
        headers = [new_header(str(session)) for session in range(sessions)]
        self._logs = await asyncio.gather(*map(self.store.create, headers))

    async def write(self, session, seq, events):
        log = self._logs[session]
        await log.append(events)
        await log.flush()

    async def close(self):
        await self.store.close()

    async def read_back(self, sessions):
        async with SessionPersistence(self._folder) as store:
            for session in range(sessions):
                async with await store.open(str(session), "read") as log:
                    yield (await log.read()).events
