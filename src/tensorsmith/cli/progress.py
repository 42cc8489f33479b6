"""A progress bar in bytes, on stderr, and only on a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

    from tensorsmith.streaming.executor import Progress

_PATIENCE = 0.3  # seconds; a shorter job never pays for importing the bar


@contextmanager
def progress_bar(action: str) -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    started, bar = time.monotonic(), None
    with ExitStack() as stack:

        def update(done: int, total: int) -> None:
            nonlocal bar
            if bar is None and time.monotonic() - started > _PATIENCE:
                bar = stack.enter_context(_new_bar())
                bar.add_task(action, completed=done, total=total)
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done, total=total)

        yield update


def _new_bar() -> Bar:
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
