"""Burn's dtypes, and the tensors that a dtype, a shape and a run of bytes describe."""

from __future__ import annotations

from typing import Any

from tensorsmith.base.layout import Layout, ShapeLike, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, opaque
from tensorsmith.formats.base import stored_tensor
from tensorsmith.sources.cast import Cast
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.storage.base import Storage

_NUMBERS = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_WIDE_BOOL = "Bool(U32)"
_STORED_AS = {
    **_NUMBERS,
    "Flex32": "float32",
    **dict.fromkeys(("Bool", "Bool(Native)", "Bool(U8)"), "bool"),
    _WIDE_BOOL: "uint32",
}
# Burn 0.21 changed how it spells bool, and no spelling suits both sides of that release.
SPELLINGS: dict[str, object] = {name: spelling for spelling, name in _NUMBERS.items()} | {"bool": {"Bool": "Native"}}


def _variant(dtype: Any) -> str:
    """A Rust enum's value, which serde writes as a name or as a map with one entry."""
    if isinstance(dtype, str):
        return dtype
    ((name, argument),) = dtype.items()
    return f"{name}({argument})" if name == "Bool" and isinstance(argument, str) else str(name)


def described(storage: Storage, start: int, size: int, dtype: Any, shape: ShapeLike) -> Tensor:
    variant, layout = _variant(dtype), Layout.row_major(as_shape(shape))
    if variant == "QFloat":
        problem = "it is quantised, in a scheme that changes between Burn's releases. Dequantise it in Burn"
        return Tensor(Absent(opaque("qfloat"), problem), layout)
    if variant not in _STORED_AS:
        return Tensor(Absent(opaque(variant), f"its dtype {variant!r} is unknown"), layout)
    stored = DTYPES[_STORED_AS[variant]]
    if (needed := stored.nbytes(layout.size)) != size:
        problem = f"its shape and dtype need {needed:,} bytes, but the file gives it {size:,}"
        return Tensor(Broken(stored, problem), layout)
    tensor = stored_tensor(storage, start, stored, shape)
    if variant == _WIDE_BOOL and not tensor.source.problem:
        return Tensor(Cast(tensor.source, DTYPES["bool"], "saturate", storage.path), layout)
    return tensor
