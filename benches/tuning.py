"""Each peer under the options that its users would try, to show that it runs under the best."""

from functools import partial

from . import driver, measure, report
from .settings import SESSIONS, WORKLOADS
from .stores import LABELS, PEERS, tuned

_CHOICES = {
    "sqlite": {
        "split": [False, True],
        "page_bytes": [1024, 4096, 16384],
        "wal_bytes": [1 << 20, 4 << 20, 32 << 20],
        "clustered": [False, True],
    },
    "lmdb": {"split": [False, True], "writemap": [False, True], "indexed": [False, True]},
    "rocksdb": {
        "split": [False, True],
        "memtable_bytes": [1 << 20, 8 << 20, 64 << 20],
        "recycle": [0, 4],
        "compression": ["none", "lz4"],
        "blobs": [False, True],
    },
    "jsonl": {"threads": [4, 16, 64]},
}


def tuning(settings):
    for key in settings.workloads or WORKLOADS:
        for sessions in settings.sessions or SESSIONS:
            for name in settings.contestants(_CHOICES):
                _compare(settings, name, key, sessions)
    return []


def _compare(settings, name, key, sessions):
    """The options in use, beside every change to one of them."""
    workload, chosen = settings.workload(key), tuned(name, key, sessions)

    def rate(change):
        make = partial(PEERS[name], **chosen | change)
        return driver.run(make, workload, sessions, settings.duration(2.5)).rate

    changes = {
        f"{option}={value!r}": {option: value}
        for option, values in _CHOICES[name].items()
        for value in values
        if value != chosen[option]
    }
    runs = {label: partial(rate, change) for label, change in ({"none": {}} | changes).items()}
    rates = measure.medians(runs, settings.rounds(3))
    rows = [
        (label, f"{found:,.0f}", f"{found / rates['none']:.2f}") for label, found in rates.items()
    ]
    title = f"{LABELS[name]}, {workload.name}, {report.plural(sessions, 'session')}"
    measure.print_table(title, ("Change", "Flushes a second", "Ratio"), rows)
    print(f"\nIn use: {chosen}")
