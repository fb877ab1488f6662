"""The `trash` folder, where files are built before they get their name, and go after losing it."""

import contextlib
import os
from collections.abc import Iterator

from . import disk, layout
from .locks import Instance, Locks


class Trash:
    def __init__(self, paths: layout.Layout, writes: disk.Disk, locks: Locks) -> None:
        self._paths = paths
        self._disk = writes
        self._locks = locks
        self._in_use: set[str] = set()

    @contextlib.contextmanager
    def entry(self, instance: Instance) -> Iterator[str]:
        """An unused path. Whatever the block leaves there waits for a `sweep`."""
        name = f"{instance.id:016x}-{next(instance.trash_numbers)}"
        self._in_use.add(name)
        try:
            yield f"{self._paths.trash}/{name}"
        finally:
            self._in_use.remove(name)

    @contextlib.contextmanager
    def scratch(self, instance: Instance) -> Iterator[str]:
        """An unused path to build at. Whatever the block leaves there is removed."""
        with self.entry(instance) as path:
            try:
                yield path
            finally:
                with contextlib.suppress(OSError):
                    disk.remove(path)

    def sweep(self, instance: Instance) -> None:
        """Remove what dead instances have left, and what this one has."""
        garbage = [
            name[0]
            for name in layout.names(self._paths.trash, layout.TRASH_NAME)
            if name[0] not in self._in_use
            and ((owner := int(name[1], 16)) == instance.id or self._locks.is_dead(owner))
        ]
        if garbage:
            # Or a power cut could bring a deleted session back without some of its files.
            self._disk.sync_folder(self._paths.sessions)
        for name in garbage:
            disk.remove(os.path.join(self._paths.trash, name))
