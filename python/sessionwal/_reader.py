"""One handle's reads: never older than its earlier ones, and never long on the event loop."""

import asyncio
from collections.abc import AsyncGenerator

from ._engine import Engine, Info, Slice
from ._types import SessionEvent
from ._vocabulary import Vocabulary


class Reader:
    def __init__(self, engine: Engine, vocabulary: Vocabulary, info: Info) -> None:
        self._engine = engine
        self._vocabulary = vocabulary
        self._session_id = info.id
        self._seen = info.position._replace(length=0, digest=0)

    async def read(self, start: int, stop: int) -> list[SessionEvent]:
        events: list[SessionEvent] = []
        async for piece in self.pieces(start, stop):
            events += piece
        return events

    async def pieces(self, start: int, stop: int) -> AsyncGenerator[list[SessionEvent], None]:
        """Yield `events[start:stop]` in pieces, while the engine fetches the next slice."""
        fetch: asyncio.Future[Slice] | None
        fetch = self._engine.read(self._session_id, start, stop, self._seen)
        try:
            while fetch is not None:
                fetched = await fetch
                if fetched.position.length > self._seen.length:
                    self._seen = fetched.position
                fetch = fetched.more()
                for index, piece in enumerate(fetched.decode()):
                    self._vocabulary.check_events(self._session_id, piece)
                    yield piece
                    if index or fetch is not None:
                        await asyncio.sleep(0)
        finally:
            if fetch is not None and not fetch.get_loop().is_closed():
                fetch.cancel()
