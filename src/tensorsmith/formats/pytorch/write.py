"""Writes a flat state dict as the zip that `torch.save` makes, with one dense storage for each distinct tensor.

The pickle is put together from opcodes, because a Pickler would want torch's own objects to name.
There is no `.format_version`: with one, torch may compute the offsets that its own zip writer
would have chosen instead of reading ours.
"""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Iterable, Mapping

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.core.checkpoint import Checkpoint, tie_aliases
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import FilePlan, metadata_left_out, require_dtypes
from tensorsmith.formats.pytorch.storages import CLASS_PREFIXES
from tensorsmith.storage.zip_layout import ZipLayout

FOLDER = "archive"  # torch uses the file's name, but the bytes shouldn't depend on that
_STORAGE_CLASSES = {dtype: f"{prefix}Storage" for prefix, dtype in CLASS_PREFIXES.items()}
# Newer dtypes have no storage class. Their tensors name the dtype, over a storage of bytes.
_UNTYPED = {
    **{name: name for name in ("uint16", "uint32", "uint64", "complex32")},
    **{f"float8_{bits}": f"float8_{bits}" for bits in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "float4_e2m1fn": "float4_e2m1fn_x2",
}
DTYPES = (*_STORAGE_CLASSES, *_UNTYPED)
SETTINGS = {"byteorder": b"little", "version": b"3\n"}  # the members beside the pickle and the storages
NO_HOOKS = pickle.GLOBAL + b"collections\nOrderedDict\n" + pickle.EMPTY_TUPLE + pickle.REDUCE


def plan(checkpoint: Checkpoint) -> FilePlan:
    require_dtypes(checkpoint, "PyTorch", DTYPES)
    tied_to = tie_aliases(checkpoint)
    stored = {name: tensor for name, tensor in checkpoint.items() if name not in tied_to}
    keys = {name: str(number) for number, name in enumerate(stored)}
    keys |= {name: keys[first] for name, first in tied_to.items()}

    records = {"data.pkl": _state_dict(checkpoint, keys), **SETTINGS}
    sizes = {name: len(data) for name, data in records.items()}
    sizes |= {f"data/{keys[name]}": tensor.nbytes for name, tensor in stored.items()}
    layout = ZipLayout((f"{FOLDER}/{name}", size) for name, size in sizes.items())
    return FilePlan(
        layout.size,
        list(zip(layout.offsets[: len(records)], records.values(), strict=True)),
        list(zip(layout.offsets[len(records) :], stored.values(), strict=True)),
        metadata_left_out(checkpoint, "a PyTorch state dict"),
        lambda crcs: layout.headers([*map(zlib.crc32, records.values()), *crcs]),
    )


def _state_dict(checkpoint: Checkpoint, keys: Mapping[str, str]) -> bytes:
    """Protocol 2, and only the opcodes that `weights_only` accepts."""
    data = bytearray(pickle.PROTO + b"\2" + pickle.EMPTY_DICT)
    for name, tensor in checkpoint.items():
        function, arguments = tensor_call(tensor, keys[name], Layout.row_major(torch_shape(checkpoint, name)))
        data += _text(name) + function + arguments + pickle.REDUCE + pickle.SETITEM
    return bytes(data + pickle.STOP)


def torch_shape(checkpoint: Checkpoint, name: str) -> Shape:
    """torch counts float4 in pairs along the last axis."""
    tensor = checkpoint[name]
    if (block := tensor.dtype.block_size) == 1:
        return tensor.shape
    if not tensor.shape or tensor.shape[-1] % block:
        raise ArgumentError(
            f"{checkpoint.where}PyTorch packs {tensor.dtype} in pairs along the last axis, and {name!r} has the "
            f"shape {tensor.shape}. Cast it with --dtype, or leave it out with --exclude."
        )
    return (*tensor.shape[:-1], tensor.shape[-1] // block)


def tensor_call(tensor: Tensor, key: str, layout: Layout, requires_grad: bool = False) -> tuple[bytes, bytes]:
    """The function and the arguments that make a view of the storage which holds `tensor`."""
    if typed := _STORAGE_CLASSES.get(tensor.dtype.name):
        rebuild, storage_class, length, dtype = "_rebuild_tensor_v2", global_code("torch", typed), tensor.size, b""
    else:
        rebuild, storage_class = "_rebuild_tensor_v3", global_code("torch.storage", "UntypedStorage")
        length, dtype = tensor.nbytes, global_code("torch", _UNTYPED[tensor.dtype.name])
        requires_grad = False  # with which torch fails to rebuild it
    storage = _tuple(_text("storage"), storage_class, _text(key), _text("cpu"), _integer(length)) + pickle.BINPERSID
    view = _integer(layout.offset), _integers(layout.shape), _integers(layout.strides)
    flag = pickle.NEWTRUE if requires_grad else pickle.NEWFALSE
    return global_code("torch._utils", rebuild), _tuple(storage, *view, flag, NO_HOOKS, dtype)


def global_code(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE if items else pickle.EMPTY_TUPLE


def _text(value: str) -> bytes:
    data = value.encode(errors="surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _integer(value: int) -> bytes:
    if value < 2**31:
        return pickle.BININT + value.to_bytes(4, "little")
    return pickle.LONG1 + b"\x08" + value.to_bytes(8, "little")


def _integers(values: Iterable[int]) -> bytes:
    return _tuple(*map(_integer, values))
