"""Progress for the passes that are no part of a job's own count of bytes, such as decompressing a file to open it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TypeAlias

# Called with the bytes done and the bytes in all, from any thread but never from two at once.
Progress: TypeAlias = Callable[[int, int], None]
Pass: TypeAlias = AbstractContextManager[Progress | None]

# Given what is being done, it shows a pass. The command line sets it, for the thread that leads the job.
display: ContextVar[Callable[[str], Pass] | None] = ContextVar("display", default=None)


def side_pass(action: str) -> Pass:
    show = display.get()
    return show(action) if show else nullcontext()
