import platform
import re
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.machine import require

if sys.platform == "linux":
    from tests.durability import seccomp
    from tests.durability.images import Image
    from tests.durability.tap import Tap
else:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def image(tmp_path):
    """A disk that is yet to be formatted."""
    made = Image(tmp_path)
    yield made
    made.remove()


@pytest.fixture
def root_in_memory():
    """For a test with thousands of syncs, none of which it is about."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder) / "store"


@pytest.fixture
def filters():
    require(seccomp.NUMBERS, f"the system call numbers of {platform.machine()} are not listed")


@pytest.fixture
def tap(filters):
    """For an `isolated` test, which installs it."""
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    require(kernel >= (6, 10), "giving an io_uring request a result needs Linux 6.10")
    return Tap()
