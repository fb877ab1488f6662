"""Writes and syncs, counted, and what the file system must be able to do."""

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import stat
import struct
import sys
import threading
from collections.abc import Iterator

from .._errors import log

FILE_MODE = 0o600
FOLDER_MODE = 0o700
CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

_FS_IOC_GETVERSION = 0x80007601 | struct.calcsize("l") << 16
_STATFS_BYTES_MAX = 4096
_LINUX_FILE_SYSTEMS = {
    0x6969: "nfs",
    0x517B: "smbfs",
    0xFF534D42: "smbfs",
    0xFE534D42: "smbfs",
    0x65735546: "fuse",
    0x01021997: "9p",
}


class SyncError(OSError):
    """A sync failed. The kernel reports that once, so a second attempt would prove nothing."""


class Disk:
    def __init__(self) -> None:
        self.syncs = 0
        self.written_bytes = 0
        self._lock = threading.Lock()

    def write(self, fd: int, data: bytes, offset: int) -> None:
        done = os.pwrite(fd, data, offset)
        while done < len(data):
            done += os.pwrite(fd, memoryview(data)[done:], offset + done)
        with self._lock:
            self.written_bytes += done

    def sync(self, fd: int, path: str, *, is_folder: bool = False) -> None:
        with self._lock:
            self.syncs += 1
        try:
            if sys.platform == "darwin":
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # fsync stops at the drive's cache there.
            elif is_folder:
                os.fsync(fd)
            else:
                os.fdatasync(fd)
        except OSError as error:
            raise SyncError(error.errno, error.strerror, path) from None

    def sync_folder(self, path: str) -> None:
        with self.changing(path):
            pass

    @contextlib.contextmanager
    def changing(self, folder: str) -> Iterator[None]:
        """Sync a folder after the block. It is opened first, so only the sync can fail by then."""
        with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as fd:
            yield
            self.sync(fd, folder, is_folder=True)

    def write_file(self, path: str, data: bytes) -> None:
        """Make a new file, and sync it."""
        with opened(path, CREATE) as fd:
            self.write(fd, data, 0)
            self.sync(fd, path)


@contextlib.contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, FILE_MODE)
    try:
        yield fd
    finally:
        os.close(fd)


def start_write_back(fd: int, offset: int, size: int) -> None:
    """Only advice. It drops no page that is dirty or being written, and leaves errors to a sync."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)


def make_folder(path: str) -> None:
    """Make a folder if it is missing. Unlike `os.makedirs`, keep new ancestors private too."""
    if not os.path.exists(parent := os.path.dirname(path)):
        make_folder(parent)
    os.makedirs(path, FOLDER_MODE, exist_ok=True)


def remove(path: str) -> None:
    """Remove a file or a folder, which may be gone, or be removed by another at the same time."""
    while os.path.lexists(path):
        with contextlib.suppress(FileNotFoundError):
            (shutil.rmtree if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)


def names_file(path: str, status: os.stat_result) -> bool:
    """Whether `path` still leads to the open file that has this status."""
    try:
        return os.path.samestat(os.stat(path), status)
    except (FileNotFoundError, NotADirectoryError):
        return False


def incarnation(fd: int, status: os.stat_result) -> tuple[int, int, bytes]:
    """Tells a file from a later one, also when it was closed and its inode number was reused."""
    generation = b""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # Not every file system keeps generations.
            generation = fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8))
    return status.st_dev, status.st_ino, generation


def check_file_system(root: str) -> None:
    """Refuse a root, made or not, where locks and syncs cannot be trusted."""
    existing = root
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    name = _file_system(existing)
    if name in ("nfs", "smbfs"):
        reason = f"a store cannot be written on a network file system ({name})"
        raise OSError(errno.ENOTSUP, reason, root)
    if "fuse" in name or name == "9p":
        log.warning("%r is on %s, whose locks and syncs may not be reliable", root, name)


def _file_system(path: str) -> str:
    libc = ctypes.CDLL(None, use_errno=True)
    # Intel macOS keeps an older struct under the plain name.
    statfs = getattr(libc, "statfs$INODE64", None) or libc.statfs
    status = ctypes.create_string_buffer(_STATFS_BYTES_MAX)
    if statfs(os.fsencode(path), status):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    if sys.platform == "darwin":
        return status.raw[72:88].partition(b"\0")[0].decode()  # f_fstypename
    return _LINUX_FILE_SYSTEMS.get(struct.unpack_from("L", status)[0], "")  # f_type
