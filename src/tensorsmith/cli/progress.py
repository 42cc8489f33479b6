"""Progress bars in bytes, on stderr, and only on a terminal."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from tensorsmith.base import passes

if TYPE_CHECKING:
    from rich.progress import Progress as Bars
    from rich.progress import TaskID

_PATIENCE = 0.3  # seconds; a shorter pass never pays for importing the bar


@contextmanager
def progress_bar(action: str) -> Iterator[passes.Progress | None]:
    """Gives the callback for the job's own count. Each other pass has a bar while it lasts."""
    if not sys.stderr.isatty():
        yield None
        return
    with ExitStack() as stack:
        display = _Display(stack)
        stack.callback(passes.display.reset, passes.display.set(display.bar))
        yield stack.enter_context(display.bar(action))


class _Display:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._bars: Bars | None = None
        self._lock = threading.Lock()

    @contextmanager
    def bar(self, action: str) -> Iterator[passes.Progress]:
        started = time.monotonic()
        task: TaskID | None = None

        def update(done: int, total: int) -> None:
            nonlocal task
            if task is not None:
                self._shown().update(task, completed=done, total=total)
            elif time.monotonic() - started > _PATIENCE:
                task = self._shown().add_task(action, completed=done, total=total)

        try:
            yield update
        finally:
            if task is not None:
                self._shown().remove_task(task)

    def _shown(self) -> Bars:
        with self._lock:
            if self._bars is None:
                self._bars = self._stack.enter_context(_new_bars())
            return self._bars


def _new_bars() -> Bars:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
    )
