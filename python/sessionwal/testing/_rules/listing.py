"""`list`: its order, its filter and its pages."""

import asyncio

from .._expect import expect, same
from .._rig import Rig, Store, events, ids, listed, tick


async def is_empty_for_empty_storage(rig: Rig) -> None:
    same(await rig.store.list(), [])
    same(await rig.store.list(prefix="s", limit=3), [])


async def puts_the_most_recently_updated_first(rig: Rig) -> None:
    await _one_by_one(rig, "bdac")
    same(await listed(rig.other), list("cadb"))
    log = await rig.store.open("d", "write")
    same(await listed(rig.store), list("cadb"))
    await log.append(events(1, 2))
    same(await listed(rig.store), list("dcab"))
    same(await listed(rig.store, limit=1), ["d"])
    await log.flush()
    same(await listed(rig.other), list("dcab"))


async def limit_keeps_the_most_recent(rig: Rig) -> None:
    await _one_by_one(rig, "bac")
    for limit in 0, 1, 2, 3, 4, 1 << 70:
        same(await listed(rig.other, limit=limit), list("cab")[:limit])


async def prefix_is_literal_and_case_sensitive(rig: Rig) -> None:
    long = "t" * 100
    names = ["a", "ab", "Ab", "a_", "a%", "a*", "a\\", "a\0b", "a\ud83d", "a\U0001f600", "ba"]
    names += ["\xe9", "\U0010ffff", f"{long}1", f"{long}2"]
    for name in names:
        await rig.stored(name, 0)
    for prefix in *names, "", "a\0", "%", "_", "abc", long:
        expected = sorted(name for name in names if name.startswith(prefix))
        same(sorted(await listed(rig.other, prefix=prefix)), expected, f"prefix {prefix!a}")


async def pages_cover_each_session_once(rig: Rig) -> None:
    # All at once, so that some share a timestamp.
    await asyncio.gather(*(rig.stored(f"{'ab'[n % 2]}{n}", 1) for n in range(14)))
    for prefix, count in ("", 14), ("a", 7):
        whole = await listed(rig.other, prefix=prefix)
        same(len(whole), count)
        for limit in 1, 3, 7:
            same(await _paged(rig.other, prefix, limit), whole, f"pages of {limit}")


async def pages_include_the_unflushed_sessions_of_their_store(rig: Rig) -> None:
    await _one_by_one(rig, "abcd")
    async with await rig.store.open("b", "write") as log, await rig.writer("new"):
        await tick()
        await log.append(events(1, 2))
        for limit in 1, 2:
            same(await _paged(rig.store, "", limit), ["b", "new", "d", "c", "a"])


async def a_page_follows_a_session_that_has_moved_or_gone(rig: Rig) -> None:
    await _one_by_one(rig, "abcd")
    last = (await rig.other.list(limit=2))[-1]
    async with await rig.store.open("c", "write") as log:
        await log.append(events(1, 2))
    same(await listed(rig.other, after=last), ["b", "a"])
    await rig.store.delete("c")
    same(await listed(rig.other, after=last), ["b", "a"])


async def never_fails_while_sessions_come_and_go(rig: Rig) -> None:
    await rig.stored("stays", 1)

    async def churn() -> None:
        for _ in range(10):
            await rig.stored("goes", 1)
            await rig.store.delete("goes")

    churning = asyncio.create_task(churn())
    while not churning.done():
        for store in rig.store, rig.other:
            found = sorted(await listed(store))
            expect(found in (["stays"], ["goes", "stays"]), f"list gave {found}")
        await asyncio.sleep(0)
    await churning


async def _one_by_one(rig: Rig, names: str) -> None:
    for name in names:
        await rig.stored(name, 1)
        await tick()


async def _paged(store: Store, prefix: str, limit: int) -> list[str]:
    found: list[str] = []
    after = None
    while page := await store.list(prefix=prefix, limit=limit, after=after):
        expect(len(page) <= limit, "a page is longer than its limit")
        expect(len(found) % limit == 0, "a page before the last was short")
        expect(not set(ids(page)) & set(found), "a session is on two pages")
        found += ids(page)
        after = page[-1]
    return found
