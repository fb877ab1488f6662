"""Waiting that cancellation cannot cut short, and waiting for another writer to leave."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ._errors import SessionAlreadyOwnedError, SessionOwnershipLostError, log

T = TypeVar("T")

_RETRY_SECONDS_MIN = 0.001
_RETRY_SECONDS_MAX = 0.02


def all_ended(works: list[asyncio.Future[Any]]) -> asyncio.Future[None]:
    """Resolves when each of `works` has ended, in any way. Cancelling it cancels none of them."""
    ended = asyncio.get_running_loop().create_future()
    left = len(works)

    def count(work: asyncio.Future[Any]) -> None:
        nonlocal left
        work.exception()  # Counts as heard, even if the waiter has left.
        left -= 1
        if not left and not ended.done():
            ended.set_result(None)

    for work in works:
        work.add_done_callback(count)
    if not works:
        ended.set_result(None)
    return ended


async def to_the_end(
    work: asyncio.Future[T], undo: Callable[[T], asyncio.Future[Any]] | None = None
) -> T:
    """Await `work`. A cancellation is raised only once it has ended and `undo` has reversed it.

    `work` is an engine's future and not a task, so a loop that shuts down does not cancel it.
    """
    cancelled: asyncio.CancelledError | None = None
    while not work.done():
        try:
            await all_ended([work])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled is None:
        return work.result()
    failure = work.exception()
    if failure is None and undo is not None:
        try:
            await to_the_end(undo(work.result()))
        except Exception as error:
            failure = error
    if isinstance(failure, OSError | SessionOwnershipLostError):
        log.error("an operation failed after its caller was cancelled: %s", failure)
    raise cancelled from failure


async def until_unowned(attempt: Callable[[], Awaitable[T]], wait_seconds: float) -> T:
    """Repeat `attempt` while the session has another writer, for at most `wait_seconds`."""
    deadline = time.monotonic() + wait_seconds
    pause = _RETRY_SECONDS_MIN
    while True:
        try:
            return await attempt()
        except SessionAlreadyOwnedError:
            left = deadline - time.monotonic()
            if left <= 0:
                raise
        # The jitter keeps two waiters from retrying in step.
        await asyncio.sleep(min(left, random.uniform(pause / 2, pause)))
        pause = min(pause * 2, _RETRY_SECONDS_MAX)
