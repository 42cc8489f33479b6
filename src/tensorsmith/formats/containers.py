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
from tensorsmith.formats.names import TORCH_TAR, WEIGHTS, has_weights, is_packed_model, model_names, visible_names
from tensorsmith.storage.places import Place
from tensorsmith.storage.tar import Tar, is_tar

if TYPE_CHECKING:
    from tensorsmith.storage.allowance import Allowance
    from tensorsmith.storage.members import Packed, Tree

_LEVELS_OF_A_CONTAINER = 20  # each byte is read through all those around it
_TORCH_PICKLE = "data.pkl"
_MODEL_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf")


def archive_of(path: Place | None) -> Tree | None:
    """That which it is a member of."""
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
            tar = Tar(source.storage, self._shared().steps)
            return source if tar.names >= set(TORCH_TAR) else self._as_folder(tar)
        if source.archive is not None and _holds_checkpoints(source):
            return self._as_folder(source.archive)
        return source

    def _shared(self) -> Allowance:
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
        return source.with_content(source.scope.attach(Decompressed(source.storage, compression, self._shared())))

    def _as_folder(self, archive: Packed) -> Input:
        from tensorsmith.storage.members import MemberPath, Tree

        self._descend()
        return Input(MemberPath(Tree(archive, self._shared(), self._depth)), self._source.scope)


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
        source.is_folder or source.storage  # noqa: B018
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
    if "archive_format" in source.names or ".data" in source.names:
        from tensorsmith.formats.unknown import refuse_foreign_folder

        refuse_foreign_folder(source)
    if source.path.name == _TORCH_PICKLE or _TORCH_PICKLE in source.names:
        from tensorsmith.formats.pytorch.unzipped import as_zip

        return as_zip(source)
    if "snapshots" in source.names and ("refs" in source.names or "blobs" in source.names):
        from tensorsmith.formats.hub_cache import snapshot_in

        return snapshot_in(source)
    visible = visible_names(source)
    if any(map(WEIGHTS.search, visible)) or not visible or formats.identify(source):
        return None
    entries = [Input(source.path / name, source.scope) for name in visible]
    if len(entries) == 1 and (_TORCH_PICKLE in entries[0].names or (archive_of(source.path) and entries[0].is_folder)):
        return entries[0]
    packed = [entry for entry in entries if is_packed_model(entry.path.name)]
    is_alone = len(packed) == 1 and not model_names(source) and not any(map(has_weights, entries))
    return packed[0] if is_alone else None
