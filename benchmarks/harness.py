"""Times contenders side by side. Rounds are interleaved, so that drift touches all of them alike."""

import mmap
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

TENSORSMITH = str(Path(sys.executable).with_name("tensorsmith"))

# A child's peak memory starts at its parent's, so commands are started from this small process.
_LAUNCHER = """
import os, sys, time
started = time.perf_counter()
quiet = (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=[quiet]), 0)
mebibytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(time.perf_counter() - started, mebibytes, os.waitstatus_to_exitcode(status))
"""


def _touch_pages(nbytes):
    if nbytes:
        with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE) as pages:
            if hasattr(mmap, "MADV_HUGEPAGE"):
                pages.madvise(mmap.MADV_HUGEPAGE)
            pages[:: mmap.PAGESIZE] = bytes(len(range(0, nbytes, mmap.PAGESIZE)))


@dataclass
class Command:
    """A whole process. Its output file is removed before each run."""

    arguments: list
    output: Path | None = None
    status: int = 0
    replaces: bool = False  # whether an empty output is there beforehand
    # Touched and freed just before. A virtual machine may have handed its free pages back, and new ones cost far more.
    warm_bytes: int = 0

    def _remove_output(self):
        if self.output and self.output.exists():
            (shutil.rmtree if self.output.is_dir() else os.unlink)(self.output)

    def __call__(self):
        self._remove_output()
        if self.replaces:
            self.output.touch()
        os.sync()
        _touch_pages(self.warm_bytes)
        # Installed packages have their bytecode cached; let an editable checkout have that too.
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
        launch = [sys.executable, "-S", "-c", _LAUNCHER, *map(str, self.arguments)]
        done = subprocess.run(launch, env=environment, capture_output=True, text=True, check=True)
        seconds, mebibytes, status = done.stdout.split()
        if int(status) != self.status:
            raise RuntimeError(f"{self.arguments} exited with {status}:\n{done.stderr}")
        self._remove_output()
        return float(seconds), float(mebibytes)


def tensorsmith(*arguments, **options):
    return Command([TENSORSMITH, *arguments], **options)


def script(code, *arguments, **options):
    return Command([sys.executable, "-c", code, *arguments], **options)


def call(function, warm_bytes=0):
    """A call in this process. Freeing its result is not timed."""

    def timed():
        _touch_pages(warm_bytes)
        started = time.perf_counter()
        result = function()
        seconds = time.perf_counter() - started
        del result
        return seconds, 0

    return timed


@dataclass
class Row:
    work: str
    ours: object
    peers: dict
    target: float | None = None  # times faster than the fastest peer
    floors: dict | None = None  # what does less work, such as `cp`
    is_long: bool = False  # run once, after only ours has warmed the page cache


class Figure(NamedTuple):
    name: str
    seconds: float  # the median
    mebibytes: float  # the highest peak, or 0 for a call


class Result(NamedTuple):
    work: str
    ours: Figure
    peer: Figure | None  # the fastest
    target: float | None
    floors: list[Figure]

    @property
    def ratio(self):
        return self.peer.seconds / self.ours.seconds


def measure(row, rounds):
    """A round before them warms up."""
    floors = row.floors or {}
    contenders = {"ours": row.ours, **row.peers, **floors}
    for run in [row.ours] if row.is_long else contenders.values():
        run()
    samples = [{name: run() for name, run in contenders.items()} for _ in range(1 if row.is_long else rounds)]

    def figure(name):
        seconds, mebibytes = zip(*(sample[name] for sample in samples), strict=True)
        return Figure(name, statistics.median(seconds), max(mebibytes))

    peer = min(map(figure, row.peers), key=lambda each: each.seconds, default=None)
    return Result(row.work, figure("ours"), peer, row.target, list(map(figure, floors)))
