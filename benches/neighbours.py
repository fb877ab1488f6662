"""How long other sessions' flushes wait while a large session is forked or deleted."""

import asyncio
import os
import time

from sessionwal import Binary, SessionPersistence, new_header

from . import driver, measure, report

_WRITERS = 16
_EVENT_BYTES = 100_000
_PAUSE_SECONDS = 0.002


def neighbours(settings):
    count = settings.size(5000)
    runs = {"native": lambda: asyncio.run(_longest_flushes(count, settings.duration(2)))}
    figures = measure.column_medians(runs, settings.rounds(3))["native"]
    megabytes = count * _EVENT_BYTES // 1_000_000
    title = f"Longest flush of {_WRITERS} sessions, beside work on one of {megabytes:,} MB"
    headings = "No work", "A fork", "Deleting the fork"
    measure.print_table(title, headings, [[*map(report.milliseconds, figures)]])
    return []


async def _longest_flushes(count, idle_seconds):
    with measure.scratch() as root:
        async with SessionPersistence(root) as store:
            async with await store.create(new_header("large")) as log:
                for seq in range(count):
                    data = Binary(os.urandom(_EVENT_BYTES))
                    await log.append([{"type": "t", "seq": seq, "data": data}])
            logs = [await store.create(new_header()) for _ in range(_WRITERS)]
            await store.flush()
            measure.settle(root)

            async def fork():
                async with await store.fork("large", new_header("fork")) as log:
                    driver.check([log.next_seq], [count])

            return [
                await _beside(logs, asyncio.sleep(idle_seconds)),
                await _beside(logs, fork()),
                await _beside(logs, store.delete("fork")),
            ]


async def _beside(logs, work):
    async def longest_flush(log):
        longest = 0.0
        while not working.done():
            started = time.perf_counter()
            await log.append([{"type": "t", "seq": log.next_seq, "data": "x" * 1000}])
            await log.flush()
            longest = max(longest, time.perf_counter() - started)
            await asyncio.sleep(_PAUSE_SECONDS)
        return longest

    working = asyncio.create_task(work)
    *longest, _result = await asyncio.gather(*map(longest_flush, logs), working)
    return max(longest)
