"""DLPack capsules, to and from descriptions of memory."""

from __future__ import annotations

from typing import NamedTuple

from tensorsmith import _native
from tensorsmith.base.layout import Layout, as_shape
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ExchangeError

BufferExporter = _native.BufferExporter

_CODES_BY_KIND = {"int": 0, "uint": 1, "float": 2, "complex": 5, "bool": 6}
_CODES_BY_NAME = {
    "bfloat16": 4,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
    "float6_e2m3fn": 15,
    "float6_e3m2fn": 16,
    "float4_e2m1fn": 17,
}
# (code, bits, lanes). A block is a vector with a lane for each element, which is how torch passes float4.
_ELEMENT_TYPES = {
    dtype: (
        _CODES_BY_NAME.get(name, _CODES_BY_KIND[dtype.kind]),
        8 * dtype.block_bytes // dtype.block_size,
        dtype.block_size,
    )
    for name, dtype in DTYPES.items()
    if dtype.kind in _CODES_BY_KIND
}
_DTYPES = {element_type: dtype for dtype, element_type in _ELEMENT_TYPES.items()}


class Foreign(NamedTuple):
    """Memory that `keep_alive` keeps alive. The layout counts blocks, from `address`."""

    keep_alive: object
    address: int
    device: tuple[int, int]
    dtype: DType
    layout: Layout
    readonly: bool


def to_capsule(memory: Foreign, *, versioned: bool, copied: bool) -> object:
    keep_alive, address, device, dtype, (shape, strides, offset), readonly = memory
    if dtype not in _ELEMENT_TYPES:
        raise ExchangeError(f"DLPack has no {dtype}. Cast the tensor with astype() first.")
    address += offset * dtype.block_bytes
    return _native.to_dlpack(
        keep_alive, address, device, _ELEMENT_TYPES[dtype], shape, strides, versioned, readonly, copied
    )


def from_capsule(capsule: object) -> Foreign:
    keep_alive, address, device, element_type, shape, strides, readonly = _native.from_dlpack(capsule)
    if element_type not in _DTYPES:
        raise ExchangeError(f"tensorsmith has no dtype for DLPack's (code, bits, lanes) {element_type}")
    layout = Layout(as_shape(shape), tuple(strides)) if strides else Layout.row_major(as_shape(shape))
    return Foreign(keep_alive, address, device, _DTYPES[element_type], layout, readonly)
