"""What a case works with: stores on one storage, second processes and sample events."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, TypeAlias

from sessionwal import new_header

from ._peer import Peer

# Any implementation will do, and cases pass wrong arguments on purpose.
Store: TypeAlias = Any
Handle: TypeAlias = Any
Factory: TypeAlias = Callable[..., Store]
Event: TypeAlias = dict[str, Any]
Call: TypeAlias = Callable[[], Any]


class StorageInUseError(ValueError):
    """Cases prune and delete whatever they find, so they refuse storage that holds sessions."""


class Rig:
    def __init__(self, factory: Factory, takeover_seconds: float, patience: float) -> None:
        self.factory = factory
        self.takeover_seconds = takeover_seconds
        self.patience = patience
        """A `wait` that only a broken store uses up."""
        self._opened = AsyncExitStack()
        self.store = self.new_store()
        self.other = self.new_store()

    def new_store(self, **options: Any) -> Store:
        store = self.factory(**options)
        self._opened.push_async_callback(store.close)
        return store

    async def new_process(self) -> Peer:
        peer = Peer()
        self._opened.push_async_callback(peer.stop)
        await peer.start(self.factory)
        return peer

    async def writer(self, session_id: str, count: int = 0) -> Handle:
        """A write handle from `store` on a new session with `count` unflushed events."""
        log = await self.store.create(new_header(session_id))
        if count:
            await log.append(events(0, count))
        return log

    async def stored(self, session_id: str, count: int) -> None:
        """Make a durable, closed session that holds `events(0, count)`."""
        async with await self.writer(session_id, count) as log:
            await log.flush()

    async def tidy(self) -> None:
        try:
            await self._opened.aclose()
        finally:
            async with self.factory() as store:
                for session_id in await listed(store):
                    await store.delete(session_id, wait=self.patience)


@asynccontextmanager
async def rigged(
    factory: Factory, takeover_seconds: float, timeout_seconds: float
) -> AsyncIterator[Rig]:
    seconds = takeover_seconds + timeout_seconds
    async with asyncio.timeout(seconds), factory() as store:
        if await store.list():
            raise StorageInUseError("the suite needs storage that holds no sessions")
    rig = Rig(factory, takeover_seconds, seconds)
    try:
        async with asyncio.timeout(seconds):
            yield rig
    except BaseException:
        with suppress(Exception):  # The first failure is the one to report.
            await asyncio.wait_for(rig.tidy(), seconds)
        raise
    await asyncio.wait_for(rig.tidy(), seconds)


def event(seq: int, data: Any) -> Event:
    return {"type": "message", "seq": seq, "time": 1000 + seq, "data": data}


def events(start: int, stop: int, text: str = "hello") -> list[Event]:
    return [event(seq, {"text": text, "parts": [seq]}) for seq in range(start, stop)]


def long_log(text: str = "hello") -> list[Event]:
    """A few megabytes: more than a store is likely to read in one step."""
    return events(0, 300, text.ljust(10_000, "."))


def flood() -> list[Event]:
    """One batch that overfills a buffer of 32 MiB, so that the next append has to wait."""
    return events(0, 40, "x" * (1 << 20))


async def read(store: Store, session_id: str, offset: int = 0) -> Any:
    """The events of a session, through a new read handle."""
    async with await store.open(session_id, "read") as log:
        return (await log.read(offset)).events


async def listed(store: Store, **arguments: Any) -> list[str]:
    return ids(await store.list(**arguments))


def ids(snapshots: list[Any]) -> list[str]:
    return [snapshot.header["id"] for snapshot in snapshots]


async def tick() -> None:
    """Let a clock that counts milliseconds move on."""
    await asyncio.sleep(0.005)
