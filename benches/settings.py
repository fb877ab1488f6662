"""What one invocation measures, and how long for."""

import gc
from dataclasses import dataclass
from pathlib import Path

from . import workloads

WORKLOADS = "1kb", "harness"
SESSIONS = 1, 16, 256
_QUICK_DIVISOR = 50


@dataclass(frozen=True)
class Settings:
    """A field that is `None` leaves the choice to each section."""

    only: list[str] | None = None
    workloads: list[str] | None = None
    sessions: list[int] | None = None
    seconds: float | None = None
    repeats: int | None = None
    log: Path | None = None
    chart: Path | None = None
    quick: bool = False

    def contestants(self, usual, possible=None):
        """Those named on the command line that a section can run, or else its `usual` ones."""
        if self.only is None:
            return list(usual)
        return [name for name in possible or usual if name in self.only]

    def workload(self, key):
        """Frozen, so that no contestant pays for the collector's walks over the workload."""
        workload = workloads.kilobyte() if key == "1kb" else workloads.harness(self.log)
        gc.collect()
        gc.freeze()
        return workload

    def duration(self, usual):
        return self.seconds or usual / (_QUICK_DIVISOR if self.quick else 1)

    def rounds(self, usual):
        return self.repeats or (1 if self.quick else usual)

    def size(self, usual):
        return max(usual // (_QUICK_DIVISOR if self.quick else 1), 1)
