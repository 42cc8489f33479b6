"""Threads that wait for a network. An interrupt ends their waits at once, though only the main thread receives it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_this_thread = threading.local()
_LONGEST_SLEEP = 1.0  # seconds. Python notices a signal that comes just before a sleep only after it


class Crew:
    """Threads that are interrupted together. A crew that one of them starts shares its fate."""

    def __init__(self) -> None:
        self._interrupted: threading.Event = getattr(_this_thread, "interrupted", None) or threading.Event()

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """What a new thread of the crew calls."""
        _this_thread.interrupted = self._interrupted
        return function(*arguments)

    def interrupt(self) -> None:
        self._interrupted.set()


def wait(seconds: float) -> None:
    whole, rest = divmod(seconds, _LONGEST_SLEEP)
    for part in (*[_LONGEST_SLEEP] * int(whole), rest):
        if Crew()._interrupted.wait(part):
            raise KeyboardInterrupt


def join(thread: threading.Thread) -> None:
    while thread.is_alive():
        thread.join(_LONGEST_SLEEP)


def in_threads(function: Callable[[Item], Result], items: Sequence[Item], most: int) -> list[Result]:
    """`map`, on up to `most` threads. After an error no more calls start."""
    from concurrent.futures import ThreadPoolExecutor

    crew = Crew()
    with ThreadPoolExecutor(most) as pool:
        try:
            return list(pool.map(lambda item: crew.run(function, item), items))
        except KeyboardInterrupt:
            crew.interrupt()
            raise
