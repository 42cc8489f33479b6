"""One dataset as a Tensor: a range of the file where it is one, and otherwise read through h5py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy

from tensorsmith.base.layout import Layout, Shape, as_shape
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTYPES, DType, from_typestr, opaque
from tensorsmith.engines import kernels
from tensorsmith.formats.base import stored_tensor
from tensorsmith.formats.hdf5.library import File, decode, explaining, h5py
from tensorsmith.formats.hdf5.tiles import Tiles
from tensorsmith.sources.array_source import ArraySource
from tensorsmith.sources.source import CHUNK_BYTES, WIDE_CHUNK_BYTES, Absent, Broken, Source
from tensorsmith.sources.stored import Stored

h5d, h5t = h5py.h5d, h5py.h5t

_CLASS_NAMES = {
    h5t.STRING: "string",
    h5t.COMPOUND: "compound",
    h5t.OPAQUE: "opaque",
    h5t.REFERENCE: "reference",
    h5t.VLEN: "ragged",
    h5t.ARRAY: "array",
    h5t.TIME: "time",
}
_BFLOAT16_FIELDS = (15, 7, 8, 0, 7)  # the sign's place, then the place and width of exponent and mantissa
_BUFFERS = 3  # of a read: the caller's, a transposed view's box, and a piece from the temporary file
_WAY_OUT = "Copy its values into an ordinary dataset with h5py"


class _Element(NamedTuple):
    dtype: DType
    big_endian: bool = False
    converted: bool = False  # by HDF5, because the file's bits aren't the dtype's, as with 12-bit integers


def _element(file_type: Any, label: str | None) -> _Element:
    kind, size = file_type.get_class(), file_type.get_size()
    if kind == h5t.OPAQUE and size == 2 and label == "bfloat16":
        return _Element(DTYPES["bfloat16"])
    if kind == h5t.FLOAT and size == 2 and (file_type.get_fields(), file_type.get_ebias()) == (_BFLOAT16_FIELDS, 127):
        return _Element(DTYPES["bfloat16"], file_type.get_order() == h5t.ORDER_BE)
    try:
        in_numpy = file_type.dtype
    except (TypeError, ValueError):
        return _Element(opaque(_CLASS_NAMES.get(kind, "unknown"), size))
    if (dtype := from_typestr(in_numpy.str)).kind == "opaque":
        return _Element(opaque(_CLASS_NAMES.get(kind, in_numpy.name), size))
    if file_type == h5t.py_create(in_numpy, logical=True):
        return _Element(dtype, in_numpy.str.startswith(">"))
    return _Element(dtype, converted=True)


class _Regions(ArraySource):
    __slots__ = ("_element", "_file", "_path", "_tiles")

    def __init__(self, file: File, path: bytes, element: _Element, shape: Shape, tiles: Tiles | None) -> None:
        super().__init__(element.dtype, shape)
        self._file, self._path, self._element, self._tiles = file, path, element, tiles

    def read_box(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        with explaining(self._file.storage.path, f"the dataset {decode(self._path[1:])!r}"):
            if self._tiles:
                self._tiles.read_box(corner, extent, out, self._decode)
            else:
                self._decode(corner, extent, out)
        if self._element.big_endian:
            kernels.swap_bytes(out, self.dtype)

    def _decode(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        dataset = self._file.dataset(self._path, self._tiles.cache_bytes if self._tiles else 0)
        region = dataset.get_space()
        if extent:
            region.select_hyperslab(corner, extent)
        wanted = h5t.py_create(numpy.dtype(self.dtype.typestr)) if self._element.converted else dataset.get_type()
        values = numpy.frombuffer(out, numpy.uint8)
        values.fill(0)  # HDF5 skips the chunks never written, if the dataset has no fill value
        dataset.read(h5py.h5s.create_simple(extent or (1,)), region, values, wanted)

    def chunk_bytes(self, layout: Layout) -> int:
        """A read takes a piece of each of a row of tall tiles, so it needs many rows."""
        if self._tiles and self._tiles.are_tall:
            return WIDE_CHUNK_BYTES
        return max(super().chunk_bytes(layout), _BUFFERS * CHUNK_BYTES)  # reading by rows uses only one

    @property
    def footprint(self) -> float:
        return _BUFFERS * self.dtype.itemsize

    @property
    def inputs(self) -> Sequence[Source]:
        """So that the file is reported, and a zip member's checksum is checked."""
        return (Stored(self._file.storage, DTYPES["uint8"]),)


def _obstacle(creation: Any, dtype: DType) -> str | None:
    if dtype.kind == "opaque":
        return f"its type is {dtype}, which is no kind of number that tensorsmith has"
    if creation.get_external_count():
        return f"it uses external storage in {decode(creation.get_external(0)[0])!r}, which isn't followed. {_WAY_OUT}"
    for number in range(creation.get_nfilters()):
        code, _, _, name = creation.get_filter(number)
        if not h5py.h5z.filter_avail(code):
            return (
                f"it needs the HDF5 filter {code} ({decode(name) or 'unnamed'}), which h5py lacks. "
                f"Name the folder of that plug-in in HDF5_PLUGIN_PATH"
            )
    return None


def dataset_tensor(file: File, dataset: Any, label: str | None) -> Tensor:
    """`label` is the attribute in which Keras names a dtype that HDF5 lacks."""
    creation, element = dataset.get_create_plist(), _element(dataset.get_type(), label)
    dtype, storing = element.dtype, creation.get_layout()
    if storing == h5d.VIRTUAL:  # asking the dataset for its shape could make HDF5 open the other files
        shape = creation.get_virtual_vspace(0).shape if creation.get_virtual_count() else ()
        virtual = Absent(dtype, f"it is a virtual dataset, whose sources aren't followed. {_WAY_OUT}")
        return Tensor(virtual, Layout.row_major(as_shape(shape)))
    if dataset.shape is None:
        return Tensor(Absent(dtype, "it has a null dataspace, so neither a shape nor values"), Layout.row_major((0,)))
    layout = Layout.row_major(as_shape(dataset.shape))
    if problem := _obstacle(creation, dtype):
        return Tensor(Absent(dtype, problem), layout)
    if storing != h5d.CHUNKED and (held := dataset.get_storage_size()):
        if held < (needed := layout.size * dataset.get_type().get_size()):
            problem = f"its shape and dtype need {needed:,} bytes, but the file gives it {held:,}"
            return Tensor(Broken(dtype, problem), layout)
        if storing == h5d.CONTIGUOUS and not element.converted:
            return stored_tensor(file.storage, dataset.get_offset(), dtype, layout.shape, big_endian=element.big_endian)
    path, tiles = h5py.h5i.get_name(dataset), None
    if storing == h5d.CHUNKED and layout.size:
        tiles = Tiles(file, path, dtype, layout.shape, creation, is_converted=element.converted)
    return as_tensor(_Regions(file, path, element, layout.shape, tiles).view())
