"""The extension types of `flax.serialization`, which Orbax's aggregate file has too.

The content of each is MessagePack again. An array is `[shape, dtype's name, row-major bytes]`, and so is a NumPy
scalar. A complex number is `[real, imaginary]`, and a tuple a list. An array of over 1 GiB is a map instead, with its
shape and its flat chunks, both keyed "0", "1" and so on.
"""

from __future__ import annotations

import re
from typing import Any

from tensorsmith.base.layout import Layout, Shape, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import FormatError
from tensorsmith.formats.base import stored_tensor
from tensorsmith.formats.flax.trees import dtype_named, is_placeholder, unreadable
from tensorsmith.formats.messagepack import Parser
from tensorsmith.formats.unlisted import stray_bytes
from tensorsmith.sources.mosaic import Mosaic, Piece
from tensorsmith.sources.source import Broken
from tensorsmith.storage.base import Storage

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"
_ARRAY_START = re.compile(rb"\x93[\x90-\x9f\xdc]")  # a list of three, of which the first is a list


class _TreeParser(Parser):
    def value(self, depth: int = 0, key: object = None) -> Any:
        value = super().value(depth, key)
        return _joined(value) if isinstance(value, dict) and _CHUNKED in value else value

    def extension(self, code: int, length: int, depth: int) -> Any:
        if code not in (_ARRAY, _COMPLEX, _SCALAR, _TUPLE):
            return super().extension(code, length, depth)
        self.storage.require(self.position, length)
        end = self.position + length
        content = self.value(depth + 1)
        if self.position != end or not isinstance(content, list):
            raise self.damaged()
        if code == _TUPLE:
            return tuple(content)
        if code == _COMPLEX:
            return complex(*content)
        shape, dtype_name, data = content
        if not isinstance(dtype_name, str) or not isinstance(data, Storage):
            raise self.damaged()
        return _array(as_shape(shape), dtype_name, data)


def _array(shape: Shape, dtype_name: str, data: Storage) -> Tensor:
    dtype, layout = dtype_named(dtype_name), Layout.row_major(shape)
    if dtype.kind == "opaque":
        return unreadable(dtype, shape)
    needed = dtype.nbytes(layout.size)
    if needed != data.size:
        problem = f"its shape and dtype need {needed:,} bytes, but the file gives it {data.size:,}"
        return Tensor(Broken(dtype, problem), layout)
    return stored_tensor(data, 0, dtype, shape)


def _in_order(numbered: dict[str, Any]) -> list[Any]:
    return [numbered[str(number)] for number in range(len(numbered))]


def _joined(chunked: dict[str, Any]) -> Tensor:
    layout = Layout.row_major(as_shape(_in_order(chunked["shape"])))
    chunks: list[Tensor] = _in_order(chunked["chunks"])
    dtype, pieces, size = chunks[0].dtype, [], 0
    for chunk in chunks:
        if chunk.source.problem:
            return Tensor(chunk.source, layout)
        if chunk.dtype != dtype or chunk.ndim != 1:
            return Tensor(Broken(dtype, "its chunks are not all flat arrays of one dtype"), layout)
        pieces.append(Piece((size,), chunk))
        size += chunk.size
    if size != layout.size:
        return Tensor(Broken(dtype, f"its shape needs {layout.size:,} values, but its chunks have {size:,}"), layout)
    return Tensor(Mosaic(dtype, (size,), pieces), layout)


def parse(storage: Storage) -> tuple[Any, list[str]]:
    """The tree, with tensors for its arrays, and a note on what follows it."""
    parser = _TreeParser(storage)
    tree = parser.value()
    return tree, stray_bytes(storage, parser.position, "after the tree")


class _FoundArray(Exception):
    pass


class _Search(Parser):
    """It stops at the start of the first array, so that a file which is cut short after that is still known."""

    def value(self, depth: int = 0, key: object = None) -> Any:
        value = super().value(depth, key)
        if is_placeholder(value):
            raise _FoundArray
        return value

    def extension(self, code: int, length: int, depth: int) -> Any:
        if code in (_ARRAY, _SCALAR) and _ARRAY_START.match(self.peek(2)):
            raise _FoundArray
        return super().extension(code, length, depth)


def has_array(storage: Storage) -> bool:
    try:
        _Search(storage).value()
    except _FoundArray:
        return True
    except FormatError:
        pass
    return False
