"""The end of the interpreter, with handles open and work under way."""

import asyncio
import signal
import subprocess
import textwrap

import pytest

from tests.durability.helpers import PATIENCE_SECONDS, events, stored
from tests.durability.processes import python, run
from tests.support.machine import REPOSITORY

OPEN_HANDLE = """
import asyncio, atexit, sys, threading, time
from sessionwal import SessionPersistence, new_header
from tests.durability.helpers import events, put, writer

store = SessionPersistence(root, **options)
log = asyncio.run(store.create(new_header("s")))
"""

# Each appends three events and flushes none. With it, the exit status.
ENDINGS = {
    "end of the program": ("asyncio.run(log.append(events(0, 3)))", 0),
    "sys.exit in a task": (
        """
        async def main():
            await log.append(events(0, 3))
            sys.exit(3)
        asyncio.run(main())
        """,
        3,
    ),
    "a loop left with calls waiting": (
        """
        async def main():
            await log.append(events(0, 3))
            calls = log.read(), store.list(), store.create(new_header("t"))
            return [asyncio.create_task(call) for call in calls]
        loop = asyncio.new_event_loop()
        tasks = loop.run_until_complete(main())
        loop.set_exception_handler(lambda *report: None)
        """,
        0,
    ),
    "dropped in the last line": ("asyncio.run(log.append(events(0, 3)))\ndel log, store", 0),
    "a thread that outlives the main one": (
        """
        def late():
            threading.main_thread().join()
            asyncio.run(log.append(events(0, 3)))
        threading.Thread(target=late).start()
        """,
        0,
    ),
    "an exit handler that closes": (
        """
        async def goodbye():
            await log.append(events(0, 3))
            assert len((await log.read()).events) == 3
            await store.close()
        atexit.register(lambda: asyncio.run(goodbye()))
        """,
        0,
    ),
    "daemon threads at work": (
        """
        async def churn(name):
            try:
                other = await writer(store, name)
                started.release()
                while True:
                    await put(other)
                    await other.read()
            except Exception as error:
                assert type(error).__name__ == "SessionHandleClosedError", error
        started = threading.Semaphore(0)
        for name in "abc":
            threading.Thread(target=asyncio.run, args=[churn(name)], daemon=True).start()
            started.acquire()
        asyncio.run(log.append(events(0, 3)))
        """,
        0,
    ),
    "daemon threads closing stores": (
        """
        async def churn():
            while True:
                async with SessionPersistence(root, **options) as fleeting:
                    await fleeting.delete(new_header()["id"])
                started.release()
        def quietly():
            try:
                asyncio.run(churn())
            except Exception as error:
                assert "closed" in str(error) or "shutdown" in str(error), error
        started = threading.Semaphore(0)
        for _ in range(3):
            threading.Thread(target=quietly, daemon=True).start()
            started.acquire()
        asyncio.run(log.append(events(0, 3)))
        """,
        0,
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_exit_stores_what_was_appended_and_says_nothing(root, options, ending):
    source, status = ENDINGS[ending]
    done = run(python(OPEN_HANDLE + textwrap.dedent(source), root, options))
    assert (done.returncode, done.stderr) == (status, "")
    assert asyncio.run(stored(root)) == events(0, 3)


@pytest.mark.parametrize("runner", ["asyncio.run", "asyncio.new_event_loop().run_until_complete"])
def test_ctrl_c_ends_a_busy_writer_with_every_append_stored(root, options, runner):
    source = f"""{OPEN_HANDLE}
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
appended = 0

async def main():
    global appended
    while True:
        await log.append(events(appended, appended + 2))
        appended += 2
        if appended % 10 == 0:
            await log.flush()
        if appended == 50:
            print("busy", flush=True)

try:
    {runner}(main())
finally:
    print(appended)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(python(source, root, options), cwd=REPOSITORY, **pipes) as process:
        try:
            assert process.stdout.readline() == "busy\n"
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=PATIENCE_SECONDS)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT, errors
    assert "panicked" not in errors
    assert asyncio.run(stored(root)) in (events(0, int(output)), events(0, int(output) + 2))
