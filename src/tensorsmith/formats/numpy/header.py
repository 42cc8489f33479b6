"""What precedes an array: a magic string, a version, a length, and a Python dict literal of that length."""

from __future__ import annotations

import ast
import re
import warnings
from typing import Any, NamedTuple

from tensorsmith.base.layout import Shape, as_shape
from tensorsmith.base.units import KIB
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage

MAGIC = b"\x93NUMPY"

_VERSIONS = {1: (2, "latin-1"), 2: (4, "latin-1"), 3: (4, "utf-8")}  # to the length's width and the encoding
_LONGEST = 256 * KIB  # Python's parser takes hundreds of bytes of memory for each one of text
_ALIGNMENT = 64
_PYTHON_2_LONG = re.compile(r"(?<=\d)L\b")


class Header(NamedTuple):
    descr: Any  # text such as "<f4", or a list of fields
    column_major: bool
    shape: Shape
    end: int  # where the data starts


def starts_array(storage: Storage, offset: int = 0) -> bool:
    return storage.read(offset, min(len(MAGIC), storage.size - offset)) == MAGIC


def read_header(storage: Storage, offset: int) -> Header:
    offset += len(MAGIC)
    major, minor = storage.read(offset, 2)
    if major not in _VERSIONS or minor:
        raise FormatError(f"{storage.path}: the .npy version {major}.{minor} is unknown. Only 1.0 to 3.0 are read.")
    width, encoding = _VERSIONS[major]
    start, length = offset + 2 + width, int.from_bytes(storage.read(offset + 2, width), "little")
    storage.require(start, length)
    if length > _LONGEST:
        raise FormatError(
            f"{storage.path}: the .npy header takes {length:,} bytes, and at most {_LONGEST:,} are read. "
            f"If the array is structured, save its fields as separate arrays."
        )
    text = storage.read(start, length)
    try:
        with warnings.catch_warnings(action="ignore"):  # the parser remarks on odd escapes
            fields = ast.literal_eval(_PYTHON_2_LONG.sub("", text.decode(encoding)).strip())
        match fields:
            case {"descr": str() | list() as descr, "fortran_order": bool(order), "shape": tuple(shape)}:
                return Header(descr, order, as_shape(shape), start + length)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, MemoryError, RecursionError) as error:
        raise _damaged(storage, text) from error
    raise _damaged(storage, text)


def _damaged(storage: Storage, text: bytes) -> FormatError:
    return FormatError(
        f"{storage.path}: the .npy header is damaged: {text.strip()[:100].decode('latin-1')!r} is not a valid dtype, "
        f"order and shape. If it was downloaded, fetch it again."
    )


def encode_header(tensor: Tensor) -> bytes:
    """Version 1.0, in NumPy's own key order and spacing, since some readers match the text and don't parse it."""
    text = f"{{'descr': '{tensor.dtype.typestr}', 'fortran_order': False, 'shape': {tuple(tensor.shape)}, }}"
    text += " " * (-(len(MAGIC) + 4 + len(text) + 1) % _ALIGNMENT) + "\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()
