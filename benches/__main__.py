"""Compare sessionwal with other durable stores, and print Markdown. A miss is not a failure."""

import argparse
import math
import os
import time
from pathlib import Path

from sessionwal import SessionPersistenceError

from . import (
    flushes,
    footprint,
    measure,
    neighbours,
    reads,
    report,
    scale,
    stall,
    tuning,
    workloads,
)
from .settings import WORKLOADS, Settings
from .stores import LABELS, PEERS

_SECTIONS = {
    "flush": flushes.throughput,
    "latency": flushes.latency,
    "neighbours": neighbours.neighbours,
    "read": reads.whole,
    "tail": reads.tail,
    "list": reads.listing,
    "disk": footprint.disk,
    "stall": stall.stall,
    "idle": footprint.idle,
    "scale": scale.scale,
    "tuning": tuning.tuning,
}
_USUAL = [*(name for name in _SECTIONS if name != "tuning"), "frameworks"]
_EXAMPLE = "example: python -m benches flush --only native,rocksdb --sessions 256 --repeats 1"


def main():
    sections, settings = _parse()
    measure.require_release_build()
    report.print_machine()
    targets = []
    for name in sections:
        if name in _SECTIONS:
            started = time.monotonic()
            targets += _SECTIONS[name](settings)
            print(f"\n<!-- {name} took {time.monotonic() - started:.0f} s -->", flush=True)
    if targets:
        report.print_targets(targets)
    if settings.quick:
        print("\nThis was a smoke run: its sizes are too small for the figures to mean anything.")
    if "frameworks" in sections:
        from . import frameworks

        frameworks.main(settings.rounds(3))


def _parse():
    parser = argparse.ArgumentParser("python -m benches", description=__doc__, epilog=_EXAMPLE)
    add = parser.add_argument
    sections = ", ".join([*_USUAL, "tuning"])
    add(
        "sections", nargs="*", type=_one_of([*_USUAL, "tuning"]), help=f"{sections} (only if named)"
    )
    add("--only", type=_several(_one_of(LABELS)), help=f"contestants among {','.join(LABELS)}")
    add("--workloads", type=_several(_one_of(WORKLOADS)), help=f"among {','.join(WORKLOADS)}")
    add("--sessions", type=_several(_positive(int)), help="concurrent writers, such as 1,16,256")
    add("--seconds", type=_positive(float), help="the length of a flush, latency or idle run")
    add("--repeats", type=_positive(int), help="how many runs each median has")
    add("--log", type=Path, help="a DeepSeek Harness log to replay, in place of a generated one")
    add("--dir", help=f"where to write (default: ${measure.DISK_VARIABLE}, or /var/tmp)")
    add("--chart", type=Path, help="draw the flush comparison in this SVG file")
    add("--quick", action="store_true", help="a smoke run of under a minute, without frameworks")
    options = vars(parser.parse_intermixed_args())
    usual = [name for name in _USUAL if not (options["quick"] and name == "frameworks")]
    sections, folder = options.pop("sections") or usual, options.pop("dir")
    settings = Settings(**options)
    if folder:
        os.environ[measure.DISK_VARIABLE] = folder
    if settings.chart and not ("flush" in sections and settings.chart.parent.is_dir()):
        parser.error("--chart needs the flush section, and a path in a folder that exists")
    if settings.chart and not settings.contestants(["native", *PEERS]):
        parser.error("--chart draws native and the peers, and --only names none of them")
    if settings.log:
        try:
            workloads.harness(settings.log)
        except (OSError, SessionPersistenceError, TypeError, ValueError) as error:
            parser.error(f"cannot replay the log: {error}")
    return sections, settings


def _one_of(names):
    def name(text):
        if text not in names:
            raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(names)}")
        return text

    return name


def _positive(kind):
    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} is no positive number")
        return kind(text)

    return number


def _several(parse):
    def comma_separated(text):
        return [parse(part) for part in text.split(",")]

    return comma_separated


if __name__ == "__main__":
    main()
