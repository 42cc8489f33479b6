"""Progress for the passes that are no part of a job's own count of bytes, such as decompressing a file to open it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias

# Called with the bytes done and the bytes in all, from any thread but never from two at once.
Progress: TypeAlias = Callable[[int, int], None]
# Called with the bytes that have just been done, from any thread.
Advance: TypeAlias = Callable[[int], None]
Pass: TypeAlias = AbstractContextManager[Progress | None]

# Given what is being done, it shows a pass. The command line sets it, for the thread that leads the job.
display: ContextVar[Callable[[str], Pass] | None] = ContextVar("display", default=None)


def side_pass(action: str) -> Pass:
    show = display.get()
    return show(action) if show else nullcontext()


def counter(progress: Progress, total: int) -> Advance:
    """For steps that know only their own bytes."""
    lock, done = threading.Lock(), 0

    def advance(nbytes: int) -> None:
        nonlocal done
        with lock:
            done += nbytes
            progress(done, total)

    return advance


@contextmanager
def counted_pass(action: str, total: int) -> Iterator[Advance]:
    with side_pass(action) as progress:
        yield counter(progress, total) if progress else uncounted


def uncounted(nbytes: int) -> None:
    """The Advance of work that is not shown."""
