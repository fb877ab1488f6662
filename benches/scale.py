"""Time per event and memory per handle, at ten times the sessions and ten times the length."""

import array
import asyncio
import gc
import itertools
import math
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from sessionwal import SessionPersistence

from . import driver, measure, report, workloads
from .stores.ours import Sessionwal

_EVENTS_PER_BATCH = 10
_FLAT = 1.5
"""The most that a cost may grow, while the size grows tenfold, and still count as flat."""

_METHOD = """
1 KB events, ten to a flush, each run in a new process. Memory is the growth of that process from
before the store to the end of the writes, so each handle carries a share of the store's buffers.
Reads go through `events()`, with the page cache warm."""


def scale(settings):
    many, long = (32 if settings.quick else 256), settings.size(20_000)
    pairs = {
        "the sessions": ((many, 100), (10 * many, 100)),
        "the length of many logs": ((many, 100), (many, 1000)),
        "the length of one log": ((1, long), (1, 10 * long)),
    }
    workload = workloads.kilobyte(_EVENTS_PER_BATCH)
    shapes = itertools.chain.from_iterable(pairs.values())
    runs = {shape: partial(_in_new_process, workload, *shape) for shape in shapes}
    figures = measure.column_medians(runs, settings.rounds(3))
    costs = {
        "Write, per event": lambda seconds: f"{seconds * 1e6:,.1f} us",
        "Read, per event": lambda seconds: f"{seconds * 1e6:,.1f} us",
        "Memory, per handle": lambda size: f"{size / 1024:,.1f} KiB",
    }
    cells = {
        shape: [show(value) for show, value in zip(costs.values(), found, strict=False)]
        for shape, found in figures.items()
    }
    rows = [
        (f"{shape[0]:,}", f"{shape[1]:,}", *cells[shape], report.milliseconds(found[-1]))
        for shape, found in figures.items()
    ]
    measure.print_table("Scale", ("Sessions", "Events in each", *costs, "Close, per handle"), rows)
    print(_METHOD)
    return [
        report.at_most(
            _FLAT,
            figures[large][index] / figures[small][index],
            f"{cost}, at ten times {grown}",
            cells[large][index],
            cells[small][index],
        )
        for grown, (small, large) in pairs.items()
        for index, cost in enumerate(costs)
    ]


def _in_new_process(workload, sessions, events):
    context = multiprocessing.get_context("spawn")
    with measure.scratch() as folder, ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_run, folder, workload, sessions, events).result()


def _run(*arguments):
    gc.collect()
    gc.freeze()
    return asyncio.run(_write_and_read(*arguments))


async def _write_and_read(folder, workload, sessions, events):
    batches = events // _EVENTS_PER_BATCH
    streams = [itertools.islice(workload.stream(session), batches) for session in range(sessions)]
    resident = _resident_bytes()
    store = Sessionwal(folder)
    await store.start(sessions)
    await driver.write_all(store, streams, 0, array.array("d"))
    measure.settle(folder)
    started = time.perf_counter()
    counts = await driver.write_all(store, streams, math.inf, array.array("d"))
    written = time.perf_counter()
    growth = _resident_bytes() - resident
    await store.close()
    closed = time.perf_counter()
    driver.check([await _count_events(folder, sessions)], [sessions * events])
    read = time.perf_counter()
    await driver.verify(store, workload, counts)
    return (
        (written - started) / (sessions * (events - _EVENTS_PER_BATCH)),
        (read - closed) / (sessions * events),
        growth / sessions,
        (closed - written) / sessions,
    )


async def _count_events(folder, sessions):
    count = 0
    async with SessionPersistence(folder) as store:
        for session in range(sessions):
            async with await store.open(str(session), "read") as log:
                async for _ in log.events():
                    count += 1
    return count


def _resident_bytes():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
