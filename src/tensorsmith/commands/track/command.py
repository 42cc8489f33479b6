"""`track`: when and where did this run go wrong?"""

from __future__ import annotations

from typing import NoReturn, Unpack

from tensorsmith.base.scope import Scope
from tensorsmith.commands.track.following import Follower
from tensorsmith.commands.track.order import saves_of
from tensorsmith.commands.track.report import Run
from tensorsmith.errors import ArgumentError, NoModelError
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.opening import opened
from tensorsmith.jobs.options import Tracking
from tensorsmith.jobs.spec import JobSpec, Sources, each_source
from tensorsmith.publishing.document import Document
from tensorsmith.storage.places import PathLike
from tensorsmith.streaming.executor import Executor


def _refuse_lone(spec: JobSpec, scope: Scope) -> NoReturn:
    """It is opened first, since it may be no checkpoint at all."""
    (path,) = spec.places
    advice = f"To follow files that are no numbered series, name them in order, or as {path / '*'}"
    try:
        opened(spec, scope)
    except NoModelError as error:
        raise ArgumentError(f"{str(error).partition('. ')[0].rstrip('.')}. {advice}") from error
    raise ArgumentError(f"{path} is the only checkpoint, and a run takes two or more. To check one, use verify.")


@taking(Tracking)
def track(source: Sources, *, html: PathLike | None = None, force: bool = False, **options: Unpack[Tracking]) -> Run:
    """Follow each tensor through a run's folder, or a list of checkpoints, in the order of their steps.

    Any finding makes the result false. `html` is a page to write, which replaces an existing file only with `force`.
    """
    executor = Executor(options.get("threads"), options.get("progress"))
    page = None if html is None else Document(html, force=force)
    spec = JobSpec.of(each_source(source), options)
    with Scope() as scope:
        saves, notes = saves_of(spec.places, scope)
        if len(saves) == 1:
            _refuse_lone(spec._replace(sources=(saves[0].path,)), scope)
        run = Follower(saves, spec, executor).run(notes)
    if page:
        from tensorsmith.commands.track.page import render

        page.publish(render(run).encode())
    return run
