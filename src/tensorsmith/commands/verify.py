"""Reading a checkpoint, or every checkpoint in a folder, and listing all that is wrong."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.base.limits import LimitError
from tensorsmith.base.passes import Progress
from tensorsmith.base.scope import Scope
from tensorsmith.commands.verification.checks import findings, verification
from tensorsmith.commands.verification.report import Finding, Verification
from tensorsmith.commands.verification.selection import Selection
from tensorsmith.errors import FormatError, UnknownFormatError
from tensorsmith.formats.base import Input
from tensorsmith.formats.containers import unwrapped
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.opening import opened
from tensorsmith.jobs.spec import JobSpec, Sources, each_source
from tensorsmith.jobs.values import Patterns
from tensorsmith.models.checkpoints import read_part
from tensorsmith.models.model import Model
from tensorsmith.storage.places import Place
from tensorsmith.streaming.executor import Executor

__all__ = ["Finding", "Verification", "verify"]


@taking()
def verify(
    source: Sources,
    *,
    root: str | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check checksums, extents, shards and values, of checkpoints or of all that are in a folder or an archive.

    Damage is a finding, and makes the result false. It is an error if no source has a known format.
    """
    executor = Executor(threads, progress)
    spec = JobSpec.of(each_source(source), {"root": root, "include": include, "exclude": exclude})

    def verify_all(places: Sequence[Place]) -> Verification:
        from tensorsmith.commands.verification import folder

        return folder.verify_all(places, Selection(spec), threads, progress)

    if len(spec.places) > 1:
        return verify_all(spec.places)
    with Scope() as scope:
        given = Input(spec.places[0], scope)
        try:
            given = given if given.is_folder else unwrapped(given)
            whole = None if given.is_folder else read_part(given)
        except (UnknownFormatError, LimitError):
            raise
        except FormatError as error:
            return Verification((Finding("unreadable", None, str(error)),))
        if whole is None:
            return verify_all([given.path])
        checkpoint = opened(spec._replace(sources=(Model.of(whole),)), scope)
        return verification(findings(checkpoint, whole, executor), len(checkpoint), checkpoint.nbytes)
