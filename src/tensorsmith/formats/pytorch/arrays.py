"""NumPy's arrays and scalars, as a pickle records them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tensorsmith.core.cast import values_of
from tensorsmith.core.source import Absent, Broken
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType, from_typestr
from tensorsmith.engines import kernels
from tensorsmith.formats.base import stored_tensor
from tensorsmith.formats.pytorch.records import Blob, OldString, Record
from tensorsmith.layout import Layout, as_shape
from tensorsmith.storage.base import InMemory, Storage
from tensorsmith.storage.decoded import Decoded, Latin1Decoder

if TYPE_CHECKING:
    from tensorsmith.formats.pytorch.rebuild import Rebuilder


def unwrapped_bytes(value: Any) -> Any:
    """The bytes, or the Latin-1 text, inside the calls that older protocols wrap bytes in."""
    if isinstance(value, Record) and value.name in ("builtins.bytes", "builtins.bytearray"):
        value = value.arguments[0] if value.arguments else b""
    if isinstance(value, Record) and value.name == "_codecs.encode":  # protocol 2 has no bytes
        value = value.arguments[0]
    return value


def stored_bytes(value: Any, rebuilder: Rebuilder, size: int | None = None) -> Storage:
    """Bytes in any of their pickled forms. Given their size, long ones are never loaded."""
    value = unwrapped_bytes(value)
    if isinstance(value, Blob):
        if value.kind != "text":
            return value.storage
        if size is not None:
            return Decoded(value.storage, size, Latin1Decoder)
        value = value.load()
    if isinstance(value, str):
        rebuilder.steps.spend(len(value) // 64)
        value = value.raw if isinstance(value, OldString) else value.encode("latin-1")
    if not isinstance(value, bytes):
        raise TypeError("array data that is not bytes")
    return InMemory(rebuilder.path, value)


def _dtype(record: Record) -> tuple[DType, bool]:
    """The dtype, and whether it is big-endian. ml_dtypes' types are pickled by their class."""
    code = record.arguments[0]
    dtype = DTYPES.get(code.removeprefix("ml_dtypes."))
    if dtype is None or dtype.block_size > 1:  # ml_dtypes doesn't pack
        dtype = from_typestr(code)
    return dtype, record.state[1] == ">"


def _array(dtype_record: Record, shape: Any, column_major: bool, data: Any, rebuilder: Rebuilder) -> Tensor | list[Any]:
    if isinstance(data, list) and dtype_record.arguments[0].startswith("O"):
        return data  # of objects, which may hold tensors
    dtype, big_endian = _dtype(dtype_record)
    layout = Layout.row_major(as_shape(shape))
    if dtype.kind == "opaque":
        return Tensor(Absent(dtype, f"it is a NumPy array of {dtype.name!r}, which is not a type of number"), layout)
    storage = stored_bytes(data, rebuilder, dtype.nbytes(layout.size))
    if storage.size != dtype.nbytes(layout.size):
        return Tensor(Broken(dtype, f"its {storage.size:,} bytes don't match its shape and dtype"), layout)
    return stored_tensor(storage, 0, dtype, layout.shape, column_major=column_major, big_endian=big_endian)


def reconstructed(rebuilder: Rebuilder, record: Record) -> Any:
    """`_reconstruct`, whose state is ([version,] shape, dtype, is column-major, data)."""
    shape, dtype, column_major, data = record.state[-4:]
    return _array(dtype, shape, bool(column_major), data, rebuilder)


def masked(rebuilder: Rebuilder, record: Record) -> tuple[Any, Tensor]:
    """`_mareconstruct`, whose state has the mask after an ordinary array's. Gives the values and the mask."""
    _, shape, dtype, column_major, data, mask = record.state[:6]
    flags = stored_bytes(mask, rebuilder, Layout.row_major(as_shape(shape)).size)
    values = _array(dtype, shape, bool(column_major), data, rebuilder)
    return values, stored_tensor(flags, 0, DTYPES["bool"], shape, column_major=bool(column_major))


def from_buffer(rebuilder: Rebuilder, record: Record) -> Any:
    """`_frombuffer` of protocol 5. Order "K" comes with the shape in storage order and a permutation."""
    data, dtype, shape, order, *rest = record.arguments
    array = _array(dtype, shape, order == "F", data, rebuilder)
    if order == "K" and rest and isinstance(array, Tensor):
        return array.transpose(rest[0])
    return array


def scalar(rebuilder: Rebuilder, record: Record) -> Any:
    dtype_record, data = record.arguments
    dtype, big_endian = _dtype(dtype_record)
    if dtype.name.startswith("O"):
        return data
    storage = stored_bytes(data, rebuilder)
    rebuilder.steps.spend(storage.size // 64)
    raw = storage.read(0, storage.size)
    if dtype.name.startswith("U"):
        return raw.decode("utf-32-be" if big_endian else "utf-32-le").rstrip("\0")
    if dtype.kind == "opaque":
        return raw
    value = memoryview(bytearray(raw))
    if big_endian:
        kernels.swap_bytes(value, dtype)
    return values_of(value, dtype)[0]
