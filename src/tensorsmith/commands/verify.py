"""Reading a checkpoint, or every checkpoint in a folder, and listing all that is wrong."""

from __future__ import annotations

from tensorsmith.base.limits import LimitError
from tensorsmith.base.scope import Scope
from tensorsmith.commands.verification.checks import findings, verification
from tensorsmith.commands.verification.report import Finding, Verification
from tensorsmith.errors import FormatError, UnknownFormatError
from tensorsmith.formats.base import Input
from tensorsmith.jobs.keywords import checking_keywords
from tensorsmith.models.reading import read_part
from tensorsmith.storage.places import PathLike, as_place
from tensorsmith.streaming.executor import Executor, Progress
from tensorsmith.transforms.select import Patterns, select

__all__ = ["Finding", "Verification", "verify"]


@checking_keywords()
def verify(
    source: PathLike,
    *,
    root: str | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    threads: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check checksums, extents, shards and values, of one checkpoint or of all that are under a folder.

    Damage is a finding, and makes the result false. A file of no known format is an error.
    """
    executor = Executor(threads, progress)
    with Scope() as scope:
        given = Input(as_place(source), scope)
        if given.is_folder:
            from tensorsmith.commands.verification.folder import Selection, verify_folder

            return verify_folder(given.path, Selection(root, include, exclude), threads, progress)
        try:
            whole = read_part(given)
        except (UnknownFormatError, LimitError):
            raise
        except FormatError as error:
            return Verification((Finding("unreadable", None, str(error)),))
        checkpoint = select(whole, root, include, exclude)
        return verification(findings(checkpoint, whole, executor), len(checkpoint), checkpoint.nbytes)
