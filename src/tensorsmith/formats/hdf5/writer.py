"""h5py lays out a file whose datasets have room but no values, and the executor fills them in."""

from __future__ import annotations

import re
from collections.abc import Hashable
from typing import Any

import numpy

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import NUMPY_DTYPES
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.base import FilePlan, require_dtypes
from tensorsmith.formats.hdf5.library import H5PY_ERRORS, h5py
from tensorsmith.formats.hdf5.sparse_file import SparseFile
from tensorsmith.sources.stored import ByteSwapped
from tensorsmith.sources.view import tie_key

h5p = h5py.h5p

_MOST_AXES = 32
_LONGEST_NAME = 65_000  # a link or an attribute must fit a header message of 64 KiB
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_IN_ORDER = h5p.CRT_ORDER_TRACKED | h5p.CRT_ORDER_INDEXED


def _is_name(text: str) -> bool:
    return not _NOT_TEXT.search(text) and 0 < len(text.encode()) <= _LONGEST_NAME


def _require_paths(checkpoint: Checkpoint) -> None:
    for name, tensor in checkpoint.items():
        parts = name.split("/")
        if "." in parts or not all(map(_is_name, parts)):
            raise ArgumentError(
                f"hdf5 can't hold the name {name!r:.200}. It takes paths whose parts are valid Unicode without NUL, "
                f"and are neither empty, nor '.', nor over {_LONGEST_NAME:,} bytes. Change it with --rename."
            )
        for depth in range(1, len(parts)):
            if (group := "/".join(parts[:depth])) in checkpoint:
                raise ArgumentError(
                    f"in hdf5, {group!r} can't be both a tensor and the group of {name!r}. Change one with --rename."
                )
        if tensor.ndim > _MOST_AXES:
            raise ArgumentError(
                f"hdf5 allows {_MOST_AXES} axes, and {name!r} has {tensor.ndim}. Leave it out with --exclude."
            )


def _ordered(kind: Any) -> Any:
    creation = h5p.create(kind)
    creation.set_obj_track_times(False)
    creation.set_link_creation_order(_IN_ORDER)
    creation.set_attr_creation_order(_IN_ORDER)
    return creation


def _create_file(image: SparseFile) -> Any:
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, image)
    # The oldest version that keeps order and has checksums. Left open, it would vary with the library.
    access.set_libver_bounds(h5py.h5f.LIBVER_V18, h5py.h5f.LIBVER_V18)
    access.set_alignment(4096, 64)  # so that large tensors can be mapped
    return h5py.File(h5py.h5f.create(repr(image).encode(), fapl=access, fcpl=_ordered(h5p.FILE_CREATE)))


def _create_dataset(group: Any, tensor: Tensor, big_endian: bool) -> Any:
    creation = h5p.create(h5p.DATASET_CREATE)
    creation.set_obj_track_times(False)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    creation.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    in_numpy = numpy.dtype(tensor.dtype.typestr).newbyteorder(">" if big_endian else "<")
    file_type = h5py.h5t.py_create(in_numpy, logical=True)
    dataset = h5py.h5d.create(group, None, file_type, h5py.h5s.create_simple(tensor.shape), creation)
    if tensor.dtype == "bfloat16":
        h5py.HLObject(dataset).attrs["dtype"] = "bfloat16"
    return dataset


def _create_tree(root: Any, checkpoint: Checkpoint, big_endian: bool) -> list[tuple[int, Tensor]]:
    linking = h5p.create(h5p.LINK_CREATE)
    linking.set_char_encoding(h5py.h5t.CSET_UTF8)
    payloads, groups, first_paths = [], set[bytes](), dict[Hashable, bytes]()
    for name, tensor in checkpoint.items():
        path = name.encode()
        parts = path.split(b"/")
        for depth in range(1, len(parts)):
            if (group := b"/".join(parts[:depth])) not in groups:
                h5py.h5g.create(root, group, linking, _ordered(h5p.GROUP_CREATE))
                groups.add(group)
        if (first := first_paths.setdefault(tie_key(tensor), path)) != path:
            root.links.create_hard(path, root, first, lcpl=linking)
            continue
        dataset = _create_dataset(root, tensor, big_endian)
        h5py.h5o.link(dataset, root, path, linking)
        if big_endian and tensor.dtype.block_bytes > 1:
            tensor = Tensor(ByteSwapped(tensor.source, tensor.dtype), tensor.layout, tensor.name)
        if tensor.size:
            payloads.append((dataset.get_offset(), tensor))
    return payloads


def lay_out(checkpoint: Checkpoint, *, big_endian: bool) -> FilePlan:
    if big_endian:  # Keras's bfloat16 is opaque bytes, with no way to state their order
        require_dtypes(checkpoint, "big-endian hdf5", NUMPY_DTYPES)
    else:
        require_dtypes(checkpoint, "hdf5", [*NUMPY_DTYPES, "bfloat16"])
    _require_paths(checkpoint)
    metadata = {key: text for key, text in checkpoint.metadata.items() if _is_name(key) and not _NOT_TEXT.search(text)}
    image = SparseFile()
    try:
        with _create_file(image) as file:
            file.attrs.update(metadata)
            payloads = _create_tree(file["/"].id, checkpoint, big_endian)
    except H5PY_ERRORS as error:
        raise ArgumentError(f"{checkpoint.where}h5py can't lay out these tensors ({error!s:.300})") from error
    lost = [key for key in checkpoint.metadata if key not in metadata]
    notes = [f"the metadata {some_of(lost)}, whose name or text hdf5 can't hold"] if lost else []
    return FilePlan(image.size, image.around((at, tensor.nbytes) for at, tensor in payloads), payloads, notes)
