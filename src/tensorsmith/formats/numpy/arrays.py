"""From the bytes of an .npy file or member to tensors. What holds no numbers is listed with the cause."""

from __future__ import annotations

import re
from math import prod
from typing import Any

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import from_typestr, opaque
from tensorsmith.errors import FormatError
from tensorsmith.formats.base import stored_tensor
from tensorsmith.formats.numpy.header import Header, read_header, starts_array
from tensorsmith.formats.unlisted import stray_bytes
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.storage.base import Storage

_TYPESTR = re.compile(r"[<>|=]?(?P<kind>[biufcmMSUV])(?P<count>\d{1,18})(\[\w+\])?")
_STEPS_OF_A_HEADER = 80
_CAUSES = {
    "O": "it is an array of Python objects, stored as a pickle, which is never loaded from a NumPy file",
    "S": "it is an array of byte strings, not of numbers",
    "U": "it is an array of strings, not of numbers",
    "M": "it is an array of dates, not of plain numbers",
    "m": "it is an array of durations, not of plain numbers",
    "V": "it is an array of void items, which are bytes of no stated type",
}
_PERHAPS_BFLOAT16 = (
    "its dtype is V2, two bytes of no stated type. NumPy saves bfloat16 so, but the type isn't guessed. "
    "Save it again as float32, or as safetensors"
)


def read_arrays(storage: Storage, first_name: str) -> tuple[list[tuple[str, Tensor]], list[str]]:
    """The tensors, and notes. Repeated `np.save`s to an open file append arrays, which get `_1`, `_2` and so on."""
    tensors: list[tuple[str, Tensor]] = []
    name, header = first_name, read_header(storage, 0)
    while True:
        itemsize = _itemsize(header.descr)
        tensors.append((name, _tensor(storage, header, itemsize)))
        if itemsize is None:
            place = f"after the header of {name!r}, with any arrays that were appended to it"
            return tensors, stray_bytes(storage, header.end, place)
        end = header.end + itemsize * prod(header.shape)
        if end >= storage.size:
            return tensors, []
        if not starts_array(storage, end):
            return tensors, stray_bytes(storage, end, f"after {name!r} that belongs to no array")
        limits.STEPS.check(_STEPS_OF_A_HEADER * len(tensors), storage.path)
        name = f"{first_name}_{len(tensors)}"
        try:
            header = read_header(storage, end)
        except FormatError as error:
            return [*tensors, (name, broken(error, storage.path))], []


def broken(error: FormatError, path: str) -> Tensor:
    """An entry in place of the error, so that the file's other arrays can still be had."""
    return Tensor(Broken(opaque("unknown"), str(error).removeprefix(f"{path}: ").rstrip(".")), Layout((), ()))


def _itemsize(descr: Any) -> int | None:
    """None if the header doesn't tell how long the data is, as when any part of an item is pickled."""
    if isinstance(descr, str):
        parts = _TYPESTR.fullmatch(descr)
        return int(parts["count"]) * (4 if parts["kind"] == "U" else 1) if parts else None
    total = 0
    for _name, inner, *shape in descr:
        if (size := _itemsize(inner)) is None:
            return None
        total += size * prod(as_shape(shape[0] if shape else ()))
    return total


def _tensor(storage: Storage, header: Header, itemsize: int | None) -> Tensor:
    descr, column_major, shape, start = header
    if isinstance(descr, list):
        name, cause = "structured", "it is a structured array. Save its fields as separate arrays"
    elif (dtype := from_typestr(descr)).kind != "opaque" and itemsize:
        return stored_tensor(storage, start, dtype, shape, column_major=column_major, big_endian=descr[0] == ">")
    else:
        name = "object" if dtype.name.startswith("O") else dtype.name if itemsize else "unknown"
        unknown = f"its dtype {descr!r} is not a type of number that tensorsmith reads"
        cause = _PERHAPS_BFLOAT16 if name == "V2" else _CAUSES.get(dtype.name[:1], unknown)
    dtype, layout = opaque(name, itemsize or 0), Layout.row_major(shape)
    if start + dtype.nbytes(layout.size) > storage.size:
        return stored_tensor(storage, start, dtype, shape)  # which is Broken, and says by how much
    return Tensor(Absent(dtype, cause), layout)
