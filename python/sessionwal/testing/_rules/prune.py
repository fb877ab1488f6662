"""Retention by age and by size."""

import asyncio
import time
from datetime import timedelta

from sessionwal import new_header

from .._expect import eventually, same
from .._rig import Rig, events, ids, listed, read, tick


async def deletes_nothing_within_its_limits(rig: Rig) -> None:
    await _oldest_first(rig, "ab")
    same(await rig.store.prune(), [])
    same(await rig.store.prune(older_than=3600, max_bytes=1 << 40), [])
    same(await rig.store.prune(older_than=timedelta(days=1)), [])
    same(await listed(rig.other), ["b", "a"])


async def goes_by_the_last_append_and_not_by_the_header(rig: Rig) -> None:
    async with await rig.store.create(new_header("s", createdAt=0)) as log:
        await log.append([{"type": "message", "seq": 0, "time": 0}])
    same(await rig.store.prune(older_than=3600), [])


async def older_than_parts_the_idle_from_the_active(rig: Rig) -> None:
    gap = 0.2
    # A round shows nothing if the machine stalls until both are old. The next has a wider gap.
    while True:
        await _oldest_first(rig, "ab")
        await asyncio.sleep(gap)
        started = time.monotonic()
        async with await rig.store.open("a", "write") as log:
            await log.append(events(3, 4))
        pruned = await rig.other.prune(older_than=gap * 0.9)
        if time.monotonic() - started < gap * 0.8:
            break
        await rig.store.delete("a")
        gap *= 2
    same([ids(pruned), await listed(rig.store)], [["b"], ["a"]])


async def max_bytes_deletes_the_oldest_until_the_rest_fit(rig: Rig) -> None:
    await _oldest_first(rig, "cadb")
    before = await rig.store.list()
    sizes = [snapshot.size_bytes for snapshot in before]
    same(await rig.store.prune(max_bytes=sum(sizes)), [])
    pruned = await rig.store.prune(max_bytes=sum(sizes[:2]))
    same(ids(pruned), ["c", "a"])
    same([each.revision for each in pruned], [before[3].revision, before[2].revision])
    same(ids(await rig.store.prune(older_than=3600, max_bytes=sum(sizes[:2]) - 1)), ["d"])
    same(await listed(rig.other), ["b"])
    same(await read(rig.other, "b"), events(0, 3))


async def skips_owned_sessions(rig: Rig) -> None:
    await _oldest_first(rig, "abcd")
    owners = [await rig.store.open("a", "write"), await rig.other.open("c", "write")]
    owners.append(await rig.writer("unwritten"))
    for dry_run in True, False:
        same(ids(await rig.store.prune(max_bytes=0, dry_run=dry_run)), ["b", "d"])
    same(await rig.store.prune(older_than=0), [])
    for log in owners:
        await log.append(events(log.next_seq, 4))
        await log.close()
        same(await read(rig.other, log.id), events(0, 4))


async def a_dry_run_only_tells(rig: Rig) -> None:
    await _oldest_first(rig, "ba")

    async def both_are_idle() -> bool:
        return ids(await rig.store.prune(older_than=0, dry_run=True)) == ["b", "a"]

    await eventually(both_are_idle)
    same(await listed(rig.other), ["a", "b"])
    await (await rig.other.open("a", "write")).close()
    same(ids(await rig.store.prune(older_than=timedelta(0))), ["b", "a"])
    same(await listed(rig.other), [])


async def _oldest_first(rig: Rig, names: str) -> None:
    for name in names:
        await rig.stored(name, 3)
        await tick()
