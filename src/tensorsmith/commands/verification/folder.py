"""Verifying every checkpoint under a folder, or several sources, one at a time.

Each folder is first opened as a whole, as any command would open it. Whichever of its files that didn't
need are then checkpoints of their own. So no reader's knowledge of its layout is repeated here.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Sequence

from tensorsmith.base.limits import LimitError
from tensorsmith.base.passes import Progress
from tensorsmith.base.scope import Scope
from tensorsmith.commands.verification import judging
from tensorsmith.commands.verification.checks import findings, verification
from tensorsmith.commands.verification.inventory import Inventory
from tensorsmith.commands.verification.listing import Folder
from tensorsmith.commands.verification.report import Finding, Verification
from tensorsmith.commands.verification.selection import Selection
from tensorsmith.core.checkpoint import Checkpoint, files_in
from tensorsmith.errors import (
    FormatError,
    MissingExtraError,
    NoModelError,
    StorageError,
    TensorsmithError,
    UnreachableError,
    some_of,
)
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.containers import archive_of, unwrapped
from tensorsmith.formats.names import INDEX, OTHER_MODELS_NOTE, TRAINING_STATE_NOTE, is_training_state
from tensorsmith.models.checkpoints import read_part
from tensorsmith.sources.stored import stored_under
from tensorsmith.storage.places import Place
from tensorsmith.streaming.executor import Executor

# These speak of files that get a check of their own.
_UNTRUE_NOTES = (f"left out {TRAINING_STATE_NOTE}", f"left out {OTHER_MODELS_NOTE}")
_MOST_DEAD_TENSORS = 2000  # a few MiB of index


class _Meter:
    """Progress in bytes of files, whose total is known before any is opened."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._progress = progress
        self._total, self._start, self._end = total, 0, 0

    def begin(self, nbytes: int) -> Progress | None:
        """Finish one checkpoint's stretch, and give the callback for the next one's."""
        self._start, self._end = self._end, self._end + nbytes
        self._total = max(self._total, self._end)  # a web server lists no shards
        return self._update if self._progress else None

    def _update(self, done: int, _: int) -> None:
        if self._progress:
            self._progress(min(self._start + done, self._end), self._total)

    def finish(self) -> None:
        if self._progress:
            self._progress(self._total, self._total)


class _Run:
    def __init__(
        self, sources: Sequence[Place], selection: Selection, threads: int | None, progress: Progress | None
    ) -> None:
        self._sources, self._selection, self._threads = sources, selection, threads
        self._top = sources[0] if len(sources) == 1 else None  # which messages then leave out
        self._inventory = Inventory(sources)
        self._meter = _Meter(self._inventory.nbytes, progress)
        self._unwrapped: set[str] = set()  # what has been checked, since several paths may lead to it
        self._found: list[Finding] = []
        self._refusals: dict[str, str] = {}  # to their kinds. A file's is met again after its folder's
        self._unread_state: list[str] = []
        self._first_error: TensorsmithError | None = None
        self._tensors = self._nbytes = self._checkpoints = 0
        self._dead_tensors = 0

    def result(self) -> Verification:
        for folder in self._inventory.folders:
            self._check_folder(folder)
        # An index comes first, and claims its shards.
        for file in sorted(self._inventory.files, key=lambda file: not INDEX.search(file.name)):
            if not self._inventory.is_done(file):
                self._check(file)
        self._meter.finish()
        if self._unread_state:
            message = f"not checked: the values in {some_of(self._unread_state)}, apart from their checksums"
            self._found.append(Finding("unchecked", None, message))
        refusals = [self._refusal(kind, message) for message, kind in self._refusals.items()]
        report = verification([*self._found, *refusals], self._tensors, self._nbytes, self._checkpoints)
        if report.ok:  # a damaged file may be the one that the selection was meant for
            self._selection.refuse_mistakes()
            if self._first_error and not self._checkpoints:
                raise self._first_error
        return report

    def _check_folder(self, folder: Folder) -> None:
        if folder.problem:
            self._refusals[folder.problem] = "unchecked"
            return
        is_sound = True
        is_one_rank = folder.path not in self._sources and partial.is_rank_folder(folder.path.name)
        if not self._inventory.is_entered(folder) and not is_one_rank:
            is_sound = self._check(folder.path) != "unreadable"
        alone = []
        for file in folder.sizes:
            if not self._inventory.is_done(file) and file.suffix != ".distcp":
                alone.append(file)
                self._check(file)
        if is_sound:
            for message in (*judging.missing_shards(folder, alone), *judging.missing_ranks(folder, alone)):
                self._refusals[message] = "unreadable"

    def _check(self, path: Place) -> str | None:
        """Gives the kind of finding, if it couldn't be opened."""
        if self._dead_tensors > _MOST_DEAD_TENSORS:  # an index has cycles, and the collector seldom runs by itself
            gc.collect()
            self._dead_tensors = 0
        with Scope() as scope:
            source = Input(path, scope)
            try:
                source = unwrapped(source)
                self._check_unwrapped(source, path)
            except (FormatError, StorageError, MissingExtraError) as error:
                return self._refuse(source, error)
        return None

    def _check_unwrapped(self, source: Input, given: Place) -> None:
        """An archive is gone through as a folder is."""
        if str(source.path) in self._unwrapped:
            return
        if source.is_folder and archive_of(source.path) is not archive_of(given):
            for folder in self._inventory.add_folders(source.path):
                self._check_folder(folder)
            self._inventory.claim_files({file.path for file in files_in(source.scope)})
        else:
            self._check_opened(source, read_part(source))
        self._unwrapped.add(str(source.path))

    def _refuse(self, source: Input, error: TensorsmithError) -> str | None:
        if isinstance(error, LimitError | MissingExtraError) and source.path == self._top:
            raise error
        if isinstance(error, UnreachableError):
            raise error
        self._first_error = self._first_error or type(error)(str(error))  # without the frames that hold its index
        if isinstance(error, NoModelError):
            return None
        message = f"{source.path}: {error}" if isinstance(error, MissingExtraError) else str(error)
        self._refusals[message] = "unreadable" if judging.shows_damage(source, error) else "unchecked"
        return self._refusals[message]

    def _check_opened(self, source: Input, whole: Checkpoint) -> None:
        progress = self._meter.begin(self._inventory.claim(whole))
        if judging.is_index_without_shards(source, whole):
            self._refusals[f"{source.path}: none of the shards of this index are here"] = "unchecked"
            return
        self._dead_tensors += len(whole)
        checkpoint = self._selection.of(whole)
        if checkpoint is None:
            return
        found: Iterable[Finding] = findings(checkpoint, whole, Executor(self._threads, progress))
        is_state = is_training_state(source.path.name)
        if source.path not in self._sources:
            found = judging.condensed(found, checkpoint, is_state=is_state)
        for finding in found:
            if is_state and finding.kind == "unchecked":  # there is such a file for each rank
                self._unread_state.append(self._relative(str(source.path)))
            elif not finding.message.startswith(_UNTRUE_NOTES):
                self._found.append(self._located(finding, checkpoint))
        self._tensors += len(checkpoint)
        self._nbytes += checkpoint.nbytes
        self._checkpoints += 1

    def _located(self, finding: Finding, checkpoint: Checkpoint) -> Finding:
        """With the tensor's file in front of the message, or else the checkpoint's."""
        tensor = checkpoint.get(finding.tensor or "")
        files = {stored.storage.path for stored in stored_under(tensor.source)} if tensor is not None else set()
        where = files.pop() if len(files) == 1 else str(checkpoint.origin.path)
        if where == str(self._top) or finding.kind == "stale_shard" or finding.message.startswith(where):
            return finding._replace(message=self._relative(finding.message))
        return finding._replace(message=self._relative(f"{where}: {finding.message}"))

    def _refusal(self, kind: str, message: str) -> Finding:
        prefix = "not checked: " if kind == "unchecked" else ""
        return Finding(kind, None, prefix + self._relative(message))

    def _relative(self, message: str) -> str:
        if self._top is None:
            return message
        with_separator = str(self._top / "_").removesuffix("_")  # which depends on the kind of place
        return message.removeprefix(with_separator)


def verify_all(
    sources: Sequence[Place], selection: Selection, threads: int | None, progress: Progress | None
) -> Verification:
    return _Run(sources, selection, threads, progress).result()
