"""HDF5, and Keras's .h5 and .keras. h5py finds the datasets, and reads only those that aren't plain ranges."""

from __future__ import annotations

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import some_of
from tensorsmith.formats.base import FilePlan, Input

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_KERAS_WEIGHTS = "model.weights.h5"
_SMALLEST_USER_BLOCK = 512


def sniff(source: Input) -> bool:
    if source.head.startswith(_SIGNATURE):
        return True
    if source.archive is not None:
        return _KERAS_WEIGHTS in source.archive.names
    if source.is_folder or source.head[257:262] == b"ustar":  # a tar's header would pass for a user block
        return False
    offset = _SMALLEST_USER_BLOCK
    while offset + len(_SIGNATURE) <= source.storage.size:
        if source.storage.read(offset, len(_SIGNATURE)) == _SIGNATURE:
            return True
        offset *= 2
    return False


def read(source: Input) -> Checkpoint:
    from tensorsmith.formats.hdf5.tree import Tree

    if source.archive is None:
        tree = Tree(source, source.storage)
    else:
        tree = Tree(source, source.archive.open(_KERAS_WEIGHTS))
        if others := [name for name in source.archive.names if name != _KERAS_WEIGHTS and not name.endswith("/")]:
            tree.notes.append(f"{some_of(others)} of {source.path.name}")
    return source.checkpoint(tree.tensors, tree.metadata, "hdf5", metadata_in_tree=True, notes=tuple(tree.notes))


def plan(checkpoint: Checkpoint) -> FilePlan:
    from tensorsmith.formats.hdf5.writer import lay_out

    return lay_out(checkpoint, big_endian=False)


def plan_big_endian(checkpoint: Checkpoint) -> FilePlan:
    from tensorsmith.formats.hdf5.writer import lay_out

    return lay_out(checkpoint, big_endian=True)
