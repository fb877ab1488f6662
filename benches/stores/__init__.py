"""The contestants.

Each is made from an empty folder, and has `start(sessions)`, `write(session, seq, events)`, which
resolves once the batch is durable, `close()`, and `read_back(sessions)`, which yields the events
of each session from the closed files.
"""

from functools import partial

from .databases import Aiosqlite, Lmdb, Rocksdb, Sqlite
from .files import Floor, Jsonl
from .ours import Sessionwal

OURS = {
    "native": {},
    "uring": {"io": "uring"},
    "pwrite": {"io": "pwrite"},
    "pure": {"backend": "pure"},
}
PEERS = {"sqlite": Sqlite, "lmdb": Lmdb, "rocksdb": Rocksdb, "jsonl": Jsonl, "aiosqlite": Aiosqlite}
LABELS = {
    "native": "sessionwal",
    "uring": 'sessionwal, io="uring"',
    "pwrite": 'sessionwal, io="pwrite"',
    "pure": 'sessionwal, backend="pure"',
    "sqlite": "SQLite, group commit",
    "lmdb": "LMDB, group commit",
    "rocksdb": "RocksDB, group commit",
    "jsonl": "JSONL, thread pool",
    "aiosqlite": "aiosqlite, a commit each",
    "floor": "bare write and fdatasync",
}

_USUAL = {
    "sqlite": {"split": False, "page_bytes": 4096, "wal_bytes": 4 << 20, "clustered": False},
    "lmdb": {"split": False, "writemap": False, "indexed": False},
    "rocksdb": {
        "split": False,
        "memtable_bytes": 1 << 20,
        "recycle": 4,
        "compression": "none",
        "blobs": False,
    },
    "jsonl": {"threads": 16},
    "aiosqlite": {},
}
_EXCEPTIONS = {
    ("sqlite", "1kb", 16): {"split": True, "page_bytes": 1024},
    ("sqlite", "1kb", 256): {"split": True, "page_bytes": 16384, "wal_bytes": 32 << 20},
    ("sqlite", "harness", 16): {"split": True, "page_bytes": 16384},
    ("sqlite", "harness", 256): {"split": True, "page_bytes": 16384},
    ("lmdb", "1kb", 16): {"indexed": True},
    ("lmdb", "1kb", 256): {"indexed": True},
    ("lmdb", "harness", 256): {"indexed": True},
    ("rocksdb", "1kb", 16): {"blobs": True},
    ("rocksdb", "1kb", 256): {"split": True, "memtable_bytes": 8 << 20, "blobs": True},
    ("rocksdb", "harness", 1): {"compression": "lz4"},
    ("rocksdb", "harness", 16): {"memtable_bytes": 8 << 20, "blobs": True},
    ("rocksdb", "harness", 256): {"split": True, "memtable_bytes": 8 << 20, "blobs": True},
}


def tuned(name, workload, sessions):
    """A peer's options for this work. `python -m benches tuning` tries the alternatives."""
    return _USUAL[name] | _EXCEPTIONS.get((name, workload, sessions), {})


def maker(name, workload, sessions):
    """A function from a folder to the contestant `name`, set up for this work."""
    if name in OURS:
        return partial(Sessionwal, **OURS[name])
    return Floor if name == "floor" else partial(PEERS[name], **tuned(name, workload, sessions))
