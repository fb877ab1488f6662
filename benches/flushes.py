"""Durable flushes a second, and their latency."""

import statistics
from functools import partial

from sessionwal import SessionPersistence

from . import driver, measure, report
from .settings import SESSIONS, WORKLOADS
from .stores import LABELS, OURS, PEERS, maker

_SECONDS = 2.5
"""Longer than the age at which the native engine checkpoints its journal."""

_GOALS = {"1kb": {1: 1.3, 16: 1.5, 256: 2}, "harness": {1: 1.3, 16: 1.5, 256: 1.75}}
_METHOD = """
Each session is one asyncio task that writes a batch and waits until it is durable. Opening the
store, creating the sessions and the first batch of each are not timed. Checkpoints and the final
close are. Everything is then read back and compared."""


def throughput(settings):
    targets, panels = [], {}
    for key in settings.workloads or WORKLOADS:
        workload = settings.workload(key)
        columns = {
            sessions: _compare(settings, key, workload, sessions)
            for sessions in settings.sessions or SESSIONS
        }
        _print_rates(settings, workload, columns)
        for sessions, runs in columns.items():
            rates = {name: _median_rate(found) for name, found in runs.items()}
            panels[workload.name, sessions] = rates
            if "native" in runs:
                targets += _against_peers(key, workload, sessions, rates)
                if (key, sessions) == ("1kb", 256):
                    targets += _group_commit(runs["native"], rates)
    print(_METHOD)
    if settings.chart:
        from . import chart

        chart.draw(panels, settings.chart)
    return targets


def _compare(settings, key, workload, sessions):
    usual = LABELS if key == "1kb" else ["native", *PEERS, "floor"]
    names = [name for name in settings.contestants(usual, LABELS) if _can_run(name, sessions)]
    run = partial(
        driver.run, workload=workload, sessions=sessions, seconds=settings.duration(_SECONDS)
    )
    runs = {name: partial(run, maker(name, key, sessions)) for name in names}
    return measure.interleaved(runs, settings.rounds(3))


def _can_run(name, sessions):
    if name == "uring":
        return _has_uring()
    return name != "floor" or sessions == 1


def _has_uring():
    try:
        SessionPersistence(measure.disk(), io="uring")
    except OSError as error:
        print(f'\nLeaving out io="uring": {error}')
        return False
    return True


def _median_rate(runs):
    return statistics.median(run.rate for run in runs)


def _print_rates(settings, workload, columns):
    def cell(runs):
        if runs is None:
            return ""
        rates = [run.rate for run in runs]
        return f"{_median_rate(runs):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"

    title = (
        f"Durable flushes a second, {workload.name}: median and range of "
        f"{report.plural(settings.rounds(3), 'run')} of {settings.duration(_SECONDS):g} s"
    )
    headings = ["Store", *(report.plural(sessions, "session") for sessions in columns)]
    rows = [[LABELS[name], *(cell(runs.get(name)) for runs in columns.values())] for name in LABELS]
    measure.print_table(title, headings, [row for row in rows if any(row[1:])])


def _against_peers(key, workload, sessions, rates):
    best = max(rates.keys() & PEERS, key=rates.get, default=None)
    if best is not None and sessions in _GOALS[key]:
        yield report.at_least(
            _GOALS[key][sessions],
            rates["native"] / rates[best],
            f"Flushes a second, {workload.name}, {report.plural(sessions, 'session')}",
            f"{rates['native']:,.0f}",
            f"{rates[best]:,.0f} ({LABELS[best]})",
        )


def _group_commit(runs, rates):
    syncs, flushes = sum(run.syncs for run in runs), sum(len(run.latencies) for run in runs)
    work = "1 KB events, 256 sessions"
    yield report.at_most(
        0.1, syncs / flushes, f"Syncs per flush, {work}", f"{syncs:,} syncs", f"{flushes:,} flushes"
    )
    if "aiosqlite" in rates:
        ours, theirs = rates["native"], rates["aiosqlite"]
        against = f"{theirs:,.0f} ({LABELS['aiosqlite']})"
        yield report.at_least(
            10, ours / theirs, f"Flushes a second, {work}", f"{ours:,.0f}", against
        )


def latency(settings):
    """By default against the peers that group commits: the rest queue for many times as long."""
    usual = ["native", "sqlite", "lmdb", "rocksdb"]
    names = [name for name in settings.contestants(usual, [*OURS, *PEERS]) if _can_run(name, 256)]
    return [
        target
        for key in settings.workloads or ["1kb"]
        for sessions in settings.sessions or [256]
        for target in _compare_latency(settings, names, key, sessions)
    ]


def _compare_latency(settings, names, key, sessions):
    workload, seconds = settings.workload(key), settings.duration(30)

    def figures(name):
        run = driver.run(maker(name, key, sessions), workload, sessions, seconds)
        ordered = sorted(run.latencies)
        return run.rate, *(ordered[int(q * (len(ordered) - 1))] for q in (0.5, 0.99, 0.999, 1))

    medians = measure.column_medians(
        {name: partial(figures, name) for name in names}, settings.rounds(1)
    )
    work = f"{workload.name}, {report.plural(sessions, 'session')}, {seconds:g} s"
    rows = [
        (LABELS[name], f"{rate:,.0f}", *map(report.milliseconds, times))
        for name, (rate, *times) in medians.items()
    ]
    headings = "Store", "Flushes a second", "Median", "p99", "p99.9", "Longest"
    measure.print_table(f"Latency of an append and its flush, {work}", headings, rows)
    p99 = {name: found[2] for name, found in medians.items()}
    best = min(p99.keys() & PEERS, key=p99.get, default=None)
    if "native" in p99 and best is not None:
        yield report.at_most(
            1,
            p99["native"] / p99[best],
            f"p99 flush latency, {work}",
            report.milliseconds(p99["native"]),
            f"{report.milliseconds(p99[best])} ({LABELS[best]})",
        )
