"""The list of cases, and a way to run them that needs no test framework."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from ._rig import Factory, Rig, StorageInUseError, rigged
from ._rules import TOPICS

_TIMEOUT_SECONDS = 120.0


@dataclass(frozen=True, slots=True)
class Case:
    """One rule of the contract, named `topic.rule`. Awaiting a call of it checks the rule."""

    name: str
    _check: Callable[[Rig], Awaitable[None]] = field(repr=False)

    async def __call__(
        self,
        factory: Factory,
        *,
        takeover_seconds: float = 0.0,
        timeout_seconds: float = _TIMEOUT_SECONDS,
    ) -> None:
        """Raise `AssertionError`, or what the store raised, unless the rule holds.

        Args:
            factory: Gives a new store on the same storage, which must hold no sessions.
            takeover_seconds: How long a killed process may still own its sessions.
            timeout_seconds: When to give up on a case that hangs, on top of the takeover time.
        """
        async with rigged(factory, takeover_seconds, timeout_seconds) as rig:
            await self._check(rig)

    def __str__(self) -> str:
        return self.name


CASES: tuple[Case, ...] = tuple(
    Case(f"{topic.__name__.rpartition('.')[2]}.{name}", check)
    for topic in TOPICS
    for name, check in vars(topic).items()
    if inspect.iscoroutinefunction(check)
    and check.__module__ == topic.__name__
    and not name.startswith("_")
)


def run(
    factory: Factory,
    cases: Iterable[Case] = CASES,
    *,
    takeover_seconds: float = 0.0,
    timeout_seconds: float = _TIMEOUT_SECONDS,
) -> None:
    """Run cases, printing a line for each, and raise their failures as one `ExceptionGroup`."""
    cases = list(cases)
    if not cases:
        raise ValueError("there are no cases to run")
    failures: list[Exception] = []
    for case in cases:
        try:
            asyncio.run(
                case(factory, takeover_seconds=takeover_seconds, timeout_seconds=timeout_seconds)
            )
        except Exception as error:
            print(f"FAIL {case}", flush=True)
            error.add_note(f"in case {case}")
            failures.append(error)
            if isinstance(error, StorageInUseError):
                break
        else:
            print(f"ok   {case}", flush=True)
    if failures:
        raise ExceptionGroup("the store did not pass", failures)
