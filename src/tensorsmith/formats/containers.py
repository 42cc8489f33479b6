"""The layer under all formats: taking off compression, and entering archives and folders that only wrap a checkpoint.

A compressed file becomes the file that it holds, at the same path. A tar or a zip becomes a folder.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from tensorsmith import formats
from tensorsmith.base import limits
from tensorsmith.errors import StorageError
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.names import (
    PACKAGE_FOLDER,
    PT2_MARKER,
    TORCH_PICKLE,
    TORCH_TAR,
    WEIGHTS,
    has_weights,
    is_packed_model,
    model_names,
    visible_names,
)
from tensorsmith.storage.places import Place
from tensorsmith.storage.tar import Tar, is_tar

if TYPE_CHECKING:
    from tensorsmith.storage.allowance import Allowance
    from tensorsmith.storage.members import Packed, Tree

_LEVELS_OF_A_CONTAINER = 20  # each byte is read through all those around it
_MODEL_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")


def archive_of(path: Place | None) -> Tree | None:
    """The archive that the path is inside, if it is inside one."""
    return getattr(path, "tree", None)  # as a MemberPath has, which most jobs needn't import


def entered(source: Input) -> Input:
    """A file's content, or an archive's top folder. Anything else stays as it is."""
    with parsing(source.path):
        return source if source.is_folder else _Layers(source).innermost()


def unwrapped(source: Input) -> Input:
    """What a path stands for in the end, which is also inside the folders that only wrap it."""
    while True:
        source = entered(_located(source))
        inner = _wrapped_by(source)
        if inner is None:
            return source
        source = inner


class _Layers:
    def __init__(self, source: Input) -> None:
        tree = archive_of(source.path)
        self._source = source
        self._depth: int = tree.depth if tree else 0
        self._allowance: Allowance | None = tree.allowance if tree else None

    def innermost(self) -> Input:
        source = self._source
        while not is_tar(source.head) and source.archive is None and formats.identify(source) is None:
            content = self._decompressed(source)
            if content is None:
                return source
            source = content
        if is_tar(source.head):
            tar = Tar(source.storage, self._shared_allowance().steps)
            return source if tar.names >= set(TORCH_TAR) else self._as_folder(tar)
        if source.archive is not None and _holds_checkpoints(source):
            return self._as_folder(source.archive)
        return source

    def _shared_allowance(self) -> Allowance:
        from tensorsmith.storage.allowance import Allowance

        self._allowance = self._allowance or Allowance(self._source.storage)
        return self._allowance

    def _descend(self) -> None:
        self._depth += 1
        limits.NESTING.check(_LEVELS_OF_A_CONTAINER * self._depth, self._source.path)

    def _decompressed(self, source: Input) -> Input | None:
        from tensorsmith.storage.compression import compression_of
        from tensorsmith.storage.decompressed import Decompressed

        compression = compression_of(source.head)
        if compression is None:
            return None
        self._descend()
        content = Decompressed(source.storage, compression, self._shared_allowance())
        return source.with_content(source.scope.attach(content))

    def _as_folder(self, archive: Packed) -> Input:
        from tensorsmith.storage.members import MemberPath, Tree

        self._descend()
        return Input(MemberPath(Tree(archive, self._shared_allowance(), self._depth)), self._source.scope)


def _holds_checkpoints(file: Input) -> bool:
    """Whether a zip is only a container, and not a format itself. A stray .npy beside a model makes no .npz."""
    from tensorsmith.formats.unknown import refuse_foreign_zip

    assert file.archive is not None
    refuse_foreign_zip(file)
    reader = formats.identify(file)
    if reader is not None and reader.__name__.endswith(".npz") and file.path.suffix != ".npz":
        return any(name.endswith(_MODEL_SUFFIXES) for name in file.archive.names)
    return reader is None


def _located(source: Input) -> Input:
    """Where there is no such file, `models.tar/a/model.pt` is that member, and `model.ckpt-1` a TensorFlow prefix."""
    try:
        if not source.is_folder:
            _ = source.storage  # which opens it
    except StorageError:
        found = _member_at(source) or _file_with_prefix(source)
        if found is None:
            raise
        return found
    return source


def _file_with_prefix(source: Input) -> Input | None:
    from tensorsmith.formats.tensorflow import file_for_prefix

    file = file_for_prefix(source.path) if isinstance(source.path, Path) or archive_of(source.path) else None
    return Input(file, source.scope) if file else None


def _member_at(source: Input) -> Input | None:
    path, parts = source.path, list[str]()
    while path.parent != path:
        path, parts = path.parent, [path.name, *parts]
        if path.suffix and path.is_file():
            top = entered(Input(path, source.scope))
            return _located(Input(top.path.joinpath(*parts), source.scope)) if top.is_folder else None
    return None


def _wrapped_by(source: Input) -> Input | None:
    """The checkpoint that a folder is only around, or that a file is only the index of."""
    if PT2_MARKER in source.names or PACKAGE_FOLDER in source.names:
        from tensorsmith.formats.unknown import refuse_foreign_folder

        refuse_foreign_folder(source)
    if source.path.name == TORCH_PICKLE or TORCH_PICKLE in source.names:
        from tensorsmith.formats.pytorch.unzipped import as_zip

        return as_zip(source)
    if "snapshots" in source.names and ("refs" in source.names or "blobs" in source.names):
        from tensorsmith.formats.hub_cache import snapshot_in

        return snapshot_in(source)
    return _only_content(source)


def _only_content(folder: Input) -> Input | None:
    """In a folder without weights of its own: its one subfolder, or its one archive that is named as a model's."""
    visible = visible_names(folder)
    if any(map(WEIGHTS.search, visible)) or not visible or formats.identify(folder):
        return None
    entries = [Input(folder.path / name, folder.scope) for name in visible]
    if len(entries) == 1:
        (only,) = entries
        if TORCH_PICKLE in only.names or (archive_of(folder.path) and only.is_folder):
            return only
    packed = [entry for entry in entries if is_packed_model(entry.path.name)]
    is_alone = len(packed) == 1 and not model_names(folder) and not any(map(has_weights, entries))
    return packed[0] if is_alone else None
