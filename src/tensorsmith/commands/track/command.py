"""`track`: when and where did this run go wrong?"""

from __future__ import annotations

from typing import Unpack

from tensorsmith.base.scope import Scope
from tensorsmith.commands.track.following import Follower
from tensorsmith.commands.track.order import saves_of
from tensorsmith.commands.track.report import Run
from tensorsmith.errors import ArgumentError
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.opening import opened
from tensorsmith.jobs.options import Tracking
from tensorsmith.jobs.spec import JobSpec, Sources, each_source
from tensorsmith.publishing.document import Document
from tensorsmith.storage.places import PathLike
from tensorsmith.streaming.executor import Executor


@taking(Tracking)
def track(source: Sources, *, html: PathLike | None = None, force: bool = False, **options: Unpack[Tracking]) -> Run:
    """Follow each tensor through a run's folder, or a list of checkpoints, in the order of their steps.

    Any finding makes the result false. `html` is a page to write, which replaces an existing file only with `force`.
    """
    executor = Executor(options.get("threads"), options.get("progress"))
    page = None if html is None else Document(html, force=force)
    spec = JobSpec.of(each_source(source), options)
    saves, notes = saves_of(spec.places)
    if len(saves) == 1:
        with Scope() as scope:
            opened(spec._replace(sources=(saves[0].path,)), scope)  # whose error is the better one, if it is none
        raise ArgumentError(
            f"{saves[0].path} is the only checkpoint, and a run takes two or more, with their steps in their names "
            f"or given in order. To check one checkpoint, use verify."
        )
    run = Follower(saves, spec, executor).run(notes)
    if page:
        from tensorsmith.commands.track.page import render

        page.publish(render(run).encode())
    return run
