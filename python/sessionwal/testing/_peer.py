"""A second process with a store of its own, which a case drives call by call."""

import asyncio
import os
import pickle
import subprocess
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace
from typing import Any

_EXIT_SECONDS = 30
_RESULT_FIELDS = "events", "header", "revision", "event_count"


class Remote:
    """Stands for the peer's store, or for one of its handles."""

    def __init__(self, peer: "Peer", number: int) -> None:
        self._peer = peer
        self._number = number

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return lambda *args, **kwargs: self._peer.ask((self._number, method, args, kwargs))


class Peer:
    """Serves one call at a time."""

    def __init__(self) -> None:
        self.store = Remote(self, 0)
        self._pipe, far_end = Pipe()
        # Not `multiprocessing.Process`, which would run the caller's main script a second time.
        program = f"from {__name__} import serve; serve({far_end.fileno()})"
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
            )

    async def start(self, factory: Callable[..., Any]) -> None:
        try:
            await self.ask(pickle.dumps(factory))
        except Exception as error:
            error.add_note(
                "a second process must be able to unpickle and call the factory: use "
                "functools.partial, or a function at the top of a module other than __main__"
            )
            raise

    async def ask(self, request: object) -> Any:
        self._pipe.send(request)
        kind, value = await asyncio.to_thread(self._pipe.recv)
        if kind == "error":
            raise value
        return Remote(self, value) if kind == "handle" else value

    async def kill(self) -> None:
        self._process.kill()
        await asyncio.to_thread(self._process.wait)

    async def exit(self) -> int:
        """Let the interpreter end normally, with nothing closed, and give its exit status."""
        with suppress(OSError):  # It may be dead already.
            self._pipe.send(None)
        return await asyncio.to_thread(self._process.wait, _EXIT_SECONDS)

    async def stop(self) -> None:
        with self._pipe:
            try:
                await self.exit()
            finally:
                await self.kill()


_held: list[Any] = []
"""In the peer: its store, then each handle that it has opened."""


def serve(descriptor: int) -> None:
    with Connection(descriptor) as pipe, suppress(EOFError):
        asyncio.run(_serve(pipe))


async def _serve(pipe: "Connection[Any, Any]") -> None:
    while (request := await asyncio.to_thread(pipe.recv)) is not None:
        try:
            pipe.send(await _answer(request))
        except Exception as error:
            pipe.send(("error", error))


async def _answer(request: Any) -> tuple[str, Any]:
    if not _held:
        _held.append(pickle.loads(request)())
        return "value", None
    number, method, args, kwargs = request
    result = await getattr(_held[number], method)(*args, **kwargs)
    if hasattr(result, "access"):
        _held.append(result)
        return "handle", len(_held) - 1
    return "value", _portable(result)


def _portable(result: Any) -> Any:
    """The contract does not ask that snapshots and read results pickle."""
    if isinstance(result, list):
        return [_portable(item) for item in result]
    fields = {name: getattr(result, name) for name in _RESULT_FIELDS if hasattr(result, name)}
    return SimpleNamespace(**fields) if fields else result
