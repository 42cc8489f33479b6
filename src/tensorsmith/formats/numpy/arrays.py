"""From the bytes of an .npy file or member to tensors. What holds no numbers is listed with the cause.

If the items hold objects, the header is followed by a pickle of the whole array, and not by its bytes.
"""

from __future__ import annotations

import re
from math import prod
from typing import Any, TypeAlias

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import from_typestr, opaque
from tensorsmith.errors import FormatError, UnknownFormatError
from tensorsmith.formats.base import parsing, stored_tensor
from tensorsmith.formats.numpy.header import Header, read_header, starts_array
from tensorsmith.formats.pytorch.unpickle import Pickle, unpickle
from tensorsmith.formats.unlisted import stray_bytes
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.storage.base import Storage

Entry: TypeAlias = tuple[str, Tensor | Pickle]

_TYPESTR = re.compile(r"[<>|=]?(?P<kind>[biufcmMSUV])(?P<count>\d{1,18})(\[\w+\])?")
_STEPS_OF_A_HEADER = 80
_CAUSES = {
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


def read_arrays(storage: Storage, first_name: str, steps: limits.Budget) -> tuple[list[Entry], list[str]]:
    """The arrays, and notes. Repeated `np.save`s to an open file append arrays, which get `_1`, `_2` and so on."""
    entries: list[Entry] = []
    name, header = first_name, read_header(storage, 0)
    while True:
        array, end = _array(storage, header, steps)
        entries.append((name, array))
        if end is None:
            place = f"after the header of {name!r}, with any arrays that were appended to it"
            return entries, stray_bytes(storage, header.end, place)
        if end >= storage.size:
            return entries, []
        if not starts_array(storage, end):
            return entries, stray_bytes(storage, end, f"after {name!r} that belongs to no array")
        limits.STEPS.check(_STEPS_OF_A_HEADER * len(entries), storage.path)
        name = f"{first_name}_{len(entries)}"
        try:
            header = read_header(storage, end)
        except FormatError as error:
            return [*entries, (name, unreadable(error, storage.path))], []


def unreadable(error: FormatError, path: str) -> Tensor:
    """An entry in place of the error, so that the file's other arrays can still be had."""
    kind = Absent if isinstance(error, limits.LimitError | UnknownFormatError) else Broken
    return Tensor(kind(opaque("unknown"), str(error).removeprefix(f"{path}: ").rstrip(".")), Layout((), ()))


def _array(storage: Storage, header: Header, steps: limits.Budget) -> tuple[Tensor | Pickle, int | None]:
    """With where it ends, if that is known."""
    if not _holds_objects(header.descr):
        itemsize = _itemsize(header.descr)
        end = None if itemsize is None else header.end + itemsize * prod(header.shape)
        return _tensor(storage, header, itemsize), end
    try:
        with parsing(storage.path):
            pickle = unpickle(storage, header.end, steps)
    except FormatError as error:
        return unreadable(error, storage.path), None
    return pickle, pickle.end


def _holds_objects(descr: Any) -> bool:
    if isinstance(descr, str):
        return descr.lstrip("<>|=").startswith("O")
    return any(_holds_objects(inner) for _name, inner, *_ in descr)


def _itemsize(descr: Any) -> int | None:
    """None if the header doesn't tell how long the data is."""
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
        name = dtype.name if itemsize else "unknown"
        unknown = f"its dtype {descr!r} is not a type of number that tensorsmith reads"
        cause = _PERHAPS_BFLOAT16 if name == "V2" else _CAUSES.get(dtype.name[:1], unknown)
    dtype, layout = opaque(name, itemsize or 0), Layout.row_major(shape)
    if start + dtype.nbytes(layout.size) > storage.size:
        return stored_tensor(storage, start, dtype, shape)  # which is Broken, and says by how much
    return Tensor(Absent(dtype, cause), layout)
