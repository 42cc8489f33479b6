"""Running a job's tasks in other processes, on any `concurrent.futures.Executor` or on Dask.

A task carries JobSpecs and no tensor data. A worker follows them to open the sources itself,
and checks that they are still the files that the plan was made from.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeVar

from tensorsmith.base.extras import require
from tensorsmith.base.scope import Scope, closing_on_error
from tensorsmith.base.text import without_secrets
from tensorsmith.errors import ArgumentError, StorageError, TensorsmithError
from tensorsmith.jobs.opening import file_versions, for_output, opened_together
from tensorsmith.jobs.options import Scheduler
from tensorsmith.jobs.spec import JobSpec
from tensorsmith.models.model import Model
from tensorsmith.publishing.base import random_name

Task = TypeVar("Task")
Result = TypeVar("Result")

_CONNECT_SECONDS = 10


@contextmanager
def _connected(scheduler: Scheduler) -> Iterator[futures.Executor]:
    if hasattr(scheduler, "get_executor"):  # Dask's Client, whose own futures are not the standard ones
        scheduler = scheduler.get_executor(pure=False)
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
def _models(run: str, pickled: bytes) -> tuple[list[Model], Scope]:
    """A worker opens the sources once for all of its tasks."""
    specs, versions = pickle.loads(pickled)  # from the user's own client, never from a checkpoint
    with closing_on_error(Scope()) as scope:
        models = opened_together(specs, scope)
        if file_versions(scope) != versions:
            raise StorageError("a worker sees other source files than the plan was made from. Did they change?")
        pairs = zip(models, specs, strict=True)
        return [for_output(model, spec) if spec.destination else model for model, spec in pairs], scope


def _perform(run: str, pickled: bytes, work: Callable[[list[Model], Task], Result], task: Task) -> Result:
    return work(_models(run, pickled)[0], task)


def distribute(
    scheduler: Scheduler,
    specs: Sequence[JobSpec],
    versions: list[tuple[int, str]],
    work: Callable[[list[Model], Task], Result],
    tasks: Sequence[Task],
    on_done: Callable[[Task], None],
) -> list[Result]:
    """`work(the specs' models, task)` for each task. `versions` are those of the files that opening them took here."""
    run, pickled = random_name(), pickle.dumps(([spec.portable() for spec in specs], versions))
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
