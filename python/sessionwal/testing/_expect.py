"""Checks that raise `AssertionError` themselves, because `python -O` removes `assert`."""

import asyncio
import pickle
import reprlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from sessionwal import SessionPersistenceError

_POLL_SECONDS = 0.01

Kinds = type[Exception] | tuple[type[Exception], ...]


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def same(actual: Any, expected: Any, name: str = "result") -> None:
    """Stricter than `==`: types, key order and the sign of zero count too."""
    if type(actual) is not type(expected):
        raise _differs(f"the type of {name}", type(actual).__name__, type(expected).__name__)
    if isinstance(expected, dict):
        if list(actual) != list(expected):
            raise _differs(f"the list of keys of {name}", list(actual), list(expected))
        for key, value in expected.items():
            same(actual[key], value, f"{name}[{key[:40]!a}]")
    elif isinstance(expected, list):
        if len(actual) != len(expected):
            raise _differs(f"the length of {name}", len(actual), len(expected))
        for index, value in enumerate(expected):
            same(actual[index], value, f"{name}[{index}]")
    elif actual != expected or (isinstance(expected, float) and actual.hex() != expected.hex()):
        raise _differs(name, actual, expected)


@contextmanager
def raises(
    kinds: Kinds, *words: str, session_id: str | None = None, hiding: str = "", **fields: Any
) -> Iterator[None]:
    """Expect an error whose message has `words` and lacks `hiding`, with these fields.

    An error of sessionwal's own must also survive pickling.
    """
    try:
        yield
    except kinds as error:
        for word in words:
            expect(word in str(error), f"{error!r} does not say {word!r}")
        expect(not hiding or hiding not in f"{error} {error!r}", f"{error!r} quotes content")
        if session_id is not None:
            fields["session_id"] = session_id
        for name, value in fields.items():
            same(getattr(error, name), value, f"the error's {name}")
        if isinstance(error, SessionPersistenceError):
            _survives_pickling(error, list(fields))
    else:
        raise AssertionError(f"nothing was raised, expected {kinds}")


async def sole_winner(racers: Iterable[Awaitable[Any]], loss: type[Exception]) -> Any:
    """Run calls at once. One must give a result, and all others must raise `loss`."""
    outcomes = await asyncio.gather(*racers, return_exceptions=True)
    won = [outcome for outcome in outcomes if not isinstance(outcome, loss)]
    expect(len(won) == 1 and not isinstance(won[0], BaseException), f"the race gave {outcomes}")
    return won[0]


async def eventually(holds: Callable[[], Awaitable[object]]) -> None:
    """Wait for a condition. The case's timeout ends the wait if it never holds."""
    while not await holds():
        await asyncio.sleep(_POLL_SECONDS)


def _survives_pickling(error: Exception, fields: list[str]) -> None:
    copy = pickle.loads(pickle.dumps(error))
    same([type(copy), str(copy)], [type(error), str(error)], "the unpickled error")
    for name in fields:
        same(getattr(copy, name), getattr(error, name), f"the unpickled error's {name}")


def _differs(name: str, actual: Any, expected: Any) -> AssertionError:
    return AssertionError(f"{name} is {reprlib.repr(actual)}, expected {reprlib.repr(expected)}")
