"""Cancels a call at each of its awaits in turn, by counting them and not by timing."""

import asyncio
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, Literal, get_args

from ._expect import expect

_AWAITS_MAX = 40

Moment = Literal["while it waits", "as its wait ends", "over and over"]


class Cut:
    """One cancellation of one call, at its `nth` await."""

    def __init__(self, nth: int, moment: Moment) -> None:
        self.name = f"await {nth}, {moment}"
        self.made = False
        """Whether the call got that far, and so was cancelled."""
        self._nth = nth
        self._moment = moment

    async def run(self, call: Awaitable[Any]) -> Any:
        """The call's result, or `None` if the cut was made."""

        async def drive() -> Any:
            return await self._step_through(call, lambda: task.cancel())

        task = asyncio.create_task(drive())
        await asyncio.wait([task])
        if task.cancelled():
            return None
        result = task.result()
        expect(not self.made, f"the call swallowed a cancellation at {self.name}")
        return result

    @types.coroutine
    def _step_through(
        self, call: Awaitable[Any], cancel: Callable[[], object]
    ) -> Generator[Any, None, Any]:
        steps = call.__await__()
        thrown: BaseException | None = None
        awaits = 0
        while True:
            try:
                awaited = steps.send(None) if thrown is None else steps.throw(thrown)
            except StopIteration as stop:
                return stop.value
            awaits += 1
            if awaits == self._nth or (self.made and self._moment == "over and over"):
                self.made = True
                if self._moment == "as its wait ends" and awaited is not None:
                    # This callback precedes the task's own, so the result is there but unseen.
                    awaited.add_done_callback(lambda _: cancel())
                else:
                    cancel()
            try:
                thrown = yield awaited
            except BaseException as error:
                thrown = error


def cuts(awaits_max: int = _AWAITS_MAX) -> Iterator[Cut]:
    """Later and later cuts, to be run one by one. The last is one that the call does not reach."""
    for nth in range(1, awaits_max + 1):
        for moment in get_args(Moment):
            yield (cut := Cut(nth, moment))
            if not cut.made:
                return
