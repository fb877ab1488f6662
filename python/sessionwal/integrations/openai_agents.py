"""A `Session` for the OpenAI Agents SDK. Needs the extra `openai-agents`."""

import asyncio
import contextlib
import json
from typing import Any

from agents import TResponseInputItem
from agents.memory import SessionSettings, coerce_session_settings, resolve_session_limit

from sessionwal import SessionEvent, SessionHandle, SessionPersistenceNotFoundError

from ._log import Log, Store, asyncio_store, from_json, new_event, to_json

__all__ = ["Session"]

_ITEM = "openai-agents/item"
_POP = "openai-agents/pop"
"""Its data is the seq of the last item that remains, or -1. Every event in between is void."""

_POP_WINDOW = 4
_ITEMS_PER_TURN = 256
"""How many are decoded before the event loop gets a turn."""


class Session:
    """A conversation's history, as `Runner.run(agent, text, session=Session("chat-1", store))`.

    It needs no closing, and any number of them, in any process, may have one `session_id`.
    """

    def __init__(
        self,
        session_id: str,
        store: Store,
        *,
        session_settings: SessionSettings | dict[str, Any] | None = None,
    ) -> None:
        self.session_id = session_id
        self.session_settings: SessionSettings | None = coerce_session_settings(
            SessionSettings() if session_settings is None else session_settings
        )
        self._log = Log(asyncio_store(store), "openai-agents", session_id)
        self._reader: SessionHandle | None = None

    async def get_items(self, limit: int | None = None) -> list[TResponseInputItem]:
        """The latest `limit` items, oldest first. The default is the settings' limit, or all."""
        count = resolve_session_limit(limit, self.session_settings)
        if count is not None and count <= 0:
            return []

        async def read(reader: SessionHandle) -> list[TResponseInputItem]:
            self._reader = reader
            events = await (_all_items(reader) if count is None else _last_items(reader, count))
            return await _decoded(events)

        if self._reader is not None:
            with contextlib.suppress(SessionPersistenceNotFoundError):
                return await read(self._reader)
            self._reader = None
        return await self._log.read(read) or []

    async def add_items(self, items: list[TResponseInputItem]) -> None:
        """Add all of `items` durably, or none."""
        texts = [to_json(item) for item in items]
        if texts:
            await self._log.write(
                lambda writer: writer.append(_item_events(texts, writer.next_seq))
            )

    async def pop_item(self) -> TResponseInputItem | None:
        """Remove and return the latest item. Its bytes stay in the log until `clear_session`."""
        return await self._log.write(_pop)

    async def clear_session(self) -> None:
        """Erase the conversation."""
        await self._log.delete()


def _item_events(texts: list[str], first_seq: int) -> list[SessionEvent]:
    return [new_event(_ITEM, seq, text) for seq, text in enumerate(texts, first_seq)]


async def _pop(writer: SessionHandle) -> TResponseInputItem | None:
    events = await _last_items(writer, 2)
    if not events:
        return None
    item: TResponseInputItem = json.loads(events.pop()["data"])
    remaining = events[0]["seq"] if events else -1
    await writer.append([new_event(_POP, writer.next_seq, remaining)])
    return item


async def _decoded(events: list[SessionEvent]) -> list[TResponseInputItem]:
    items: list[TResponseInputItem] = []
    for start in range(0, len(events), _ITEMS_PER_TURN):
        if start:
            await asyncio.sleep(0)
        items += from_json([event["data"] for event in events[start : start + _ITEMS_PER_TURN]])
    return items


async def _all_items(log: SessionHandle) -> list[SessionEvent]:
    items: list[SessionEvent] = []
    for event in (await log.read()).events:
        if event["type"] == _ITEM:
            items.append(event)
        elif event["type"] == _POP:
            while items and items[-1]["seq"] > event["data"]:
                items.pop()
    return items


async def _last_items(log: SessionHandle, count: int) -> list[SessionEvent]:
    """Walks back from the end, and jumps over what each pop made void."""
    items: list[SessionEvent] = []
    window = (await log.tail(count)).events
    seq = window[-1]["seq"] if window else -1
    while seq >= 0 and len(items) < count:
        if seq < window[0]["seq"]:
            start = max(0, seq + 1 - (count - len(items)) - _POP_WINDOW)
            window = (await log.read(start, seq + 1 - start)).events
        event = window[seq - window[0]["seq"]]
        if event["type"] == _ITEM:
            items.append(event)
        seq = min(event["data"], seq - 1) if event["type"] == _POP else seq - 1
    return items[::-1]
