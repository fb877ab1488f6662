"""What an inspection of one session comes to."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from sessionwal import (
    SessionPersistence,
    SessionPersistenceCorruptionError,
    SessionPersistenceError,
    maintenance,
)
from sessionwal.maintenance import Damage, Finding, Head, Intact, SessionFolder, TornTail

from . import _terminal


def name_of(session: str | SessionFolder) -> str:
    """The session's id, or the name of its folder if the id is lost."""
    if isinstance(session, str):
        return session
    return session.name if session.id is None else session.id


async def listed_count(store: SessionPersistence, name: str) -> int:
    """How many events a session should have, or 0 if that is unknown."""
    with suppress(SessionPersistenceError):
        if (snapshot := await store.stat(name)) is not None:
            return snapshot.event_count
    return 0


@dataclass(slots=True)
class Inspection:
    store: SessionPersistence
    session: str | SessionFolder
    progress: Callable[[float], None]
    head: Head | None = None
    event_count: int = 0
    damage: list[Damage] = field(default_factory=list)
    torn_tail: TornTail | None = None

    @property
    def name(self) -> str:
        return name_of(self.session)

    @property
    def status(self) -> str:
        return "damaged" if self.damage else "torn" if self.torn_tail else "ok"

    async def run(self) -> AsyncGenerator[Finding, None]:
        """The findings, each once it has been counted."""
        expected = await listed_count(self.store, self.name)
        try:
            async with aclosing(maintenance.inspect(self.store, self.session)) as findings:
                async for finding in findings:
                    self._count(finding)
                    self.progress(self.event_count / expected if expected else 0)
                    yield finding
        except SessionPersistenceCorruptionError as error:
            self._count(damage := Damage(error.path, error.offset, error.seq, None))
            yield damage

    def record(self) -> dict[str, Any]:
        return {
            "id": self.name,
            "status": self.status,
            "event_count": self.event_count,
            "has_header": self.head is not None,
            "damage": [asdict(damage) for damage in self.damage],
            "torn_tail": self.torn_tail and asdict(self.torn_tail),
        }

    def details(self) -> list[str]:
        lines = [] if self.head else ["lost the header"]
        for damage in self.damage:
            lines.append(f"{_loss(damage)}: damage at offset {damage.offset} of {damage.path}")
        if torn := self.torn_tail:
            lines.append(
                f"{_terminal.size(torn.size_bytes)} of an unfinished write, which is no loss, "
                f"at offset {torn.offset} of {torn.path}"
            )
        return lines

    def _count(self, finding: Finding) -> None:
        match finding:
            case Head():
                self.head = finding
            case Intact(events):
                self.event_count += len(events)
            case Damage():
                self.damage.append(finding)
            case TornTail():
                self.torn_tail = finding


def _loss(damage: Damage) -> str:
    first, resume = damage.first_seq, damage.resume_seq
    if resume is None:
        return f"lost any events from seq {first} on"
    if resume <= first:
        return "lost no event"
    return f"lost seq {first}" if resume == first + 1 else f"lost seqs {first} to {resume - 1}"
