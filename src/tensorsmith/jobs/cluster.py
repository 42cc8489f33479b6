"""Running a job's tasks in other processes, on any `concurrent.futures.Executor` or on Dask.

A task carries a recipe and no tensor data. A worker follows the recipe to open the sources itself,
and checks that they are still the files that the plan was made from.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from tensorsmith.base.extras import require
from tensorsmith.base.scope import Scope, closing_on_error
from tensorsmith.base.text import without_secrets
from tensorsmith.errors import ArgumentError, StorageError, TensorsmithError
from tensorsmith.jobs.opening import file_versions
from tensorsmith.publishing.base import random_name

Opened = TypeVar("Opened")
Task = TypeVar("Task")
Result = TypeVar("Result")
# The address of a Dask scheduler, or an executor.
Scheduler: TypeAlias = str | futures.Executor

_CONNECT_SECONDS = 10


@contextmanager
def _connected(scheduler: Scheduler) -> Iterator[futures.Executor]:
    if not isinstance(scheduler, str):
        if not hasattr(scheduler, "submit"):
            raise ArgumentError(f"the scheduler is a Dask address or an Executor, not a {type(scheduler).__name__}")
        yield scheduler
        return
    distributed = require("distributed", "cluster", "--scheduler")
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StorageError(f"can't reach the Dask scheduler at {without_secrets(scheduler)}: {error}") from error
    with client:
        yield client.get_executor(pure=False)


@lru_cache(maxsize=1)
def _opened(run: str, pickled: bytes) -> tuple[Any, Scope]:
    """A worker opens the sources once for all of its tasks."""
    recipe, versions = pickle.loads(pickled)  # from the user's own client, never from a checkpoint
    with closing_on_error(Scope()) as scope:
        opened = recipe(scope)
        if file_versions(scope) != versions:
            raise StorageError("a worker sees other source files than the plan was made from. Did they change?")
    return opened, scope


def _perform(run: str, pickled: bytes, work: Callable[[Any, Task], Result], task: Task) -> Result:
    return work(_opened(run, pickled)[0], task)


def distribute(
    scheduler: Scheduler,
    recipe: Callable[[Scope], Opened],
    versions: list[tuple[int, str]],
    work: Callable[[Opened, Task], Result],
    tasks: Sequence[Task],
    on_done: Callable[[Task], None],
) -> list[Result]:
    """`work(recipe(scope), task)` for each task. `versions` are those of the files that the recipe opened here."""
    run, pickled = random_name(), pickle.dumps((recipe, versions))
    with _connected(scheduler) as pool:
        pending = {pool.submit(_perform, run, pickled, work, task): task for task in tasks}
        try:
            for future in futures.as_completed(pending):
                future.result()
                on_done(pending[future])
            return [future.result() for future in pending]
        except BaseException as error:
            # What can't be cancelled may still be writing, and must finish before anything is cleaned up.
            futures.wait([future for future in pending if not future.cancel()])
            if isinstance(error, TensorsmithError) or not isinstance(error, Exception):
                raise
            raise TensorsmithError(f"a worker failed: {error!r}") from error
