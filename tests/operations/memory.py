"""The peak memory of a Python program in a process of its own."""

import re
import sys

from tests.cli.helpers import process

# `ru_maxrss` would not do: a child starts with its parent's.
_REPORT = """
import atexit, pathlib, sys
atexit.register(lambda: sys.stderr.write(pathlib.Path("/proc/self/status").read_text()))
"""


def measure(program, *arguments):
    """Its peak resident bytes, and how many lines and bytes it printed."""
    line_count = size_bytes = 0
    with process(sys.executable, "-c", _REPORT + program, *arguments) as child:
        while printed := child.stdout.read(1 << 20):
            line_count += printed.count(b"\n")
            size_bytes += len(printed)
        report = child.stderr.read().decode()
        assert child.wait() == 0, report
    return int(re.search(r"VmHWM:\s*(\d+) kB", report)[1]) * 1024, line_count, size_bytes
