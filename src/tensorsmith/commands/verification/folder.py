"""Verifying every checkpoint under a folder, or several sources, one at a time.

Each folder is first opened as a whole, as any command would open it. Whichever of its files that didn't
need are then checkpoints of their own. So no reader's knowledge of its layout is repeated here.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable, Iterator, Sequence

from tensorsmith.base.limits import LimitError
from tensorsmith.base.passes import Progress
from tensorsmith.base.scope import Scope
from tensorsmith.base.units import counted
from tensorsmith.commands.verification.checks import findings, verification
from tensorsmith.commands.verification.listing import Folder, identity, is_checkpoint, is_damaged, walk
from tensorsmith.commands.verification.report import Finding, Verification
from tensorsmith.commands.verification.selection import Selection
from tensorsmith.core.checkpoint import Checkpoint, files_in, members_in
from tensorsmith.errors import (
    FormatError,
    MissingExtraError,
    NoModelError,
    StorageError,
    TensorsmithError,
    UnknownFormatError,
    UnreachableError,
    some_of,
)
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input
from tensorsmith.formats.containers import archive_of, unwrapped
from tensorsmith.formats.names import INDEX, OTHER_MODELS_NOTE, TRAINING_STATE_NOTE, is_training_state
from tensorsmith.models.checkpoints import read_part
from tensorsmith.models.index import stale_shards
from tensorsmith.sources.source import Broken
from tensorsmith.sources.stored import stored_under
from tensorsmith.storage.places import Place
from tensorsmith.streaming.executor import Executor

# These speak of files that get a check of their own.
_UNTRUE_NOTES = (f"left out {TRAINING_STATE_NOTE}", f"left out {OTHER_MODELS_NOTE}")
_MOST_DEAD_TENSORS = 2000  # a few MiB of index


class _Meter:
    """Progress in bytes of files, whose total is known before any is opened."""

    def __init__(self, sizes: Iterable[int], progress: Progress | None) -> None:
        self._progress = progress
        self._total, self._start, self._end = sum(sizes), 0, 0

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


def _condensed(found: Iterable[Finding], checkpoint: Checkpoint, *, is_state: bool) -> Iterator[Finding]:
    """For a checkpoint beside the folder's model: damage stays a fault, and the rest takes a line of each kind."""
    zeros, unchecked, damaged = [], [], dict[str, list[Finding]]()
    for finding in found:
        name = finding.tensor or ""
        tensor = checkpoint.get(name)
        is_sound_but_unread = tensor is not None and tensor.source.problem and not isinstance(tensor.source, Broken)
        if finding.kind == "zeros":
            zeros.append(name)
        elif finding.kind in ("unreadable", "not_numeric") and is_sound_but_unread:
            unchecked.append(finding)
        elif finding.kind == "unreadable":
            damaged.setdefault(finding.message, []).append(finding)
        elif finding.kind in ("infinity", "nan") and tensor.size == 1:  # a best loss so far, or a constant for masking
            yield finding._replace(kind="nonfinite_scalar")
        elif finding.kind != "left_out" or not is_state:
            yield finding
    for first, *others in damaged.values():  # a missing shard takes all its tensors with it
        yield first._replace(message=f"{first.message}, as for {len(others):,} more") if others else first
    if zeros and not is_state:
        yield Finding("zeros", None, f"{counted(len(zeros), 'matrix', 'matrices')} of all zeros: {some_of(zeros)}")
    if is_state:
        unchecked = [each for each in unchecked if each.kind != "not_numeric"]
    if unchecked:
        first = unchecked[0]
        count = counted(len(unchecked), "tensor")
        yield Finding("unchecked", None, f"the values of {count} weren't checked. {first.tensor!r}: {first.message}")


def _shows_damage(source: Input, error: TensorsmithError) -> bool:
    if isinstance(error, LimitError | MissingExtraError):
        return False
    if not isinstance(error, FormatError):
        return True
    if source.is_folder:
        return not isinstance(error, UnknownFormatError)
    return is_damaged(source, error) and (is_checkpoint(source.path.name) or not isinstance(error, UnknownFormatError))


class _Run:
    def __init__(
        self, sources: Sequence[Place], selection: Selection, threads: int | None, progress: Progress | None
    ) -> None:
        self._sources, self._selection, self._threads = sources, selection, threads
        self._top = sources[0] if len(sources) == 1 else None  # which messages then leave out
        self._identities: dict[str, Place] = {}  # of the files, by their paths
        self._sizes: dict[Place | None, int] = {}  # by identity
        self._files: list[Place] = []  # that are named as sources
        self._folders = [folder for source in sources for folder in self._folders_of(source)]
        self._meter = _Meter(self._sizes.values(), progress)
        self._unwrapped: set[str] = set()  # what has been checked, since several paths may lead to it
        self._done_paths: set[str] = set()
        self._done_folders: set[str] = set()  # that one of those is directly in
        self._done_files: set[Place | str] = set()  # by identity
        self._found: list[Finding] = []
        self._refusals: dict[str, str] = {}  # to their kinds. A file's is met again after its folder's
        self._unread_state: list[str] = []
        self._first_error: TensorsmithError | None = None
        self._tensors = self._nbytes = self._checkpoints = 0
        self._dead_tensors = 0

    def _folders_of(self, source: Place) -> list[Folder]:
        with Scope() as scope:
            given = Input(source, scope)
            if given.is_folder:
                return self._listed(source)
            self._files.append(source)
            self._identities[str(source)] = identity(source)
            self._sizes[identity(source)] = (given if given.exists else unwrapped(given)).storage.size
        return []

    def _listed(self, top: Place) -> list[Folder]:
        folders = list(walk(top))
        for folder in folders:
            for file, size in folder.sizes.items():
                self._identities[str(file)] = identity(file)
                self._sizes[identity(file)] = size
        return folders

    def result(self) -> Verification:
        for folder in self._folders:
            self._check_folder(folder)
        for file in sorted(self._files, key=lambda file: not INDEX.search(file.name)):  # an index claims its shards
            if self._identities[str(file)] not in self._done_files:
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
        is_in_parent = any(str(file) in self._done_paths for file in folder.sizes)
        is_in_parent |= (
            not folder.sizes and str(folder.path) in self._done_folders
        )  # as Orbax's, whose files have no suffix
        is_one_rank = folder.path not in self._sources and partial.is_rank_folder(folder.path.name)
        if not is_in_parent and not is_one_rank:
            is_sound = self._check(folder.path) != "unreadable"
        alone = []
        for file in folder.sizes:
            if self._identities[str(file)] not in self._done_files and file.suffix != ".distcp":
                alone.append(file)
                self._check(file)
        if is_sound:
            self._require_all_shards(folder, alone)
            self._require_all_ranks(folder, alone)

    def _require_all_shards(self, folder: Folder, alone: list[Place]) -> None:
        """Of the numbered sets whose files were each checked alone, for want of an index."""
        sets: dict[tuple[str, int], list[Place]] = {}
        for file in folder.sizes:
            if file.suffix != ".gguf" and (shard := partial.as_shard(file.name)) and shard.total:
                sets.setdefault((shard.family, shard.total), []).append(file)
        for (family, total), files in sets.items():
            if len(files) < total and set(files) <= set(alone):
                message = f"{folder.path / family}: only {len(files)} of these {total} shards are here"
                self._refusals[message] = "unreadable"

    def _require_all_ranks(self, folder: Folder, alone: list[Place]) -> None:
        """Of the sets that we can't join. Their names show a gap, and some say how many there are."""
        sets: dict[tuple[str, int | None], set[int]] = {}
        for file in alone:
            if (rank := partial.as_rank(file.name)) and (rank.total or file.name.startswith("consolidated.")):
                sets.setdefault((rank.family, rank.total), set()).add(rank.number)
        for (family, total), numbers in sets.items():
            expected = total or max(numbers) + 1
            if len(numbers) < expected:
                self._refusals[f"{folder.path / family}: only {len(numbers)} of {expected} ranks are here"] = (
                    "unreadable"
                )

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
            for folder in self._listed(source.path):
                self._check_folder(folder)
            self._claim_files({file.path for file in files_in(source.scope)})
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
        self._refusals[message] = "unreadable" if _shows_damage(source, error) else "unchecked"
        return self._refusals[message]

    def _check_opened(self, source: Input, whole: Checkpoint) -> None:
        progress = self._meter.begin(self._claim(whole))
        if (
            not source.is_folder
            and whole.origin.shards
            and len(files_in(whole)) == 1
            and not archive_of(source.path)
            and INDEX.search(source.path.name)
        ):
            # As when a download leaves out `*.bin`. A folder's own model is opened through its folder.
            self._refusals[f"{source.path}: none of the shards of this index are here"] = "unchecked"
            return
        self._dead_tensors += len(whole)
        checkpoint = self._selection.of(whole)
        if checkpoint is None:
            return
        found: Iterable[Finding] = findings(checkpoint, whole, Executor(self._threads, progress))
        is_state = is_training_state(source.path.name)
        if source.path not in self._sources:
            found = _condensed(found, checkpoint, is_state=is_state)
        for finding in found:
            if is_state and finding.kind == "unchecked":  # there is such a file for each rank
                self._unread_state.append(self._relative(str(source.path)))
            elif not finding.message.startswith(_UNTRUE_NOTES):
                self._found.append(self._located(finding, checkpoint))
        self._tensors += len(checkpoint)
        self._nbytes += checkpoint.nbytes
        self._checkpoints += 1

    def _claim(self, whole: Checkpoint) -> int:
        """Mark its files as done, and count the bytes of those that weren't."""
        origin, sizes = whole.origin, {file.path: file.size for file in files_in(whole)}
        sizes |= {str(member): self._sizes.get(member, 0) for member in members_in(whole)}
        if origin.folder is not None:  # they are findings of this checkpoint
            sizes |= {str(origin.folder / name): 0 for name in stale_shards(origin)}
        return sum(sizes[path] for path in self._claim_files(sizes) if is_checkpoint(path))

    def _claim_files(self, paths: Iterable[str]) -> list[str]:
        """Gives those that weren't done."""
        new = []
        for path in paths:
            file = self._identities.get(path, path)
            new += [] if file in self._done_files else [path]
            self._done_files.add(file)
            self._done_paths.add(path)
            self._done_folders.add(os.path.dirname(path))
        return new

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
        return message.removeprefix(str(self._top / "_")[:-1]) if self._top else message


def verify_all(
    sources: Sequence[Place], selection: Selection, threads: int | None, progress: Progress | None
) -> Verification:
    return _Run(sources, selection, threads, progress).result()
