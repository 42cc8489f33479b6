"""The tensors of Burn 0.13 and earlier: a list of numbers, whose dtype has to be inferred."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping
from types import NoneType
from typing import Any

from tensorsmith.base.layout import Layout, ShapeLike, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, opaque
from tensorsmith.formats.base import stored_tensor
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.storage.base import InMemory

# Rust's names, each with our dtype and the code with which struct packs it.
_FLOATS = {"f32": ("float32", "f"), "f64": ("float64", "d")}
_BIT_PATTERNS = {"f16": ("float16", "H"), "bf16": ("bfloat16", "H")}
_INTEGERS = {"i8": ("int8", "b"), "i16": ("int16", "h"), "i32": ("int32", "i"), "i64": ("int64", "q")}


def _element(values: list[Any], kinds: set[type], settings: Mapping[str, Any]) -> tuple[str, str]:
    declared = str(settings.get("float")).rpartition("::")[2]
    if kinds == {bool}:
        return "bool", "?"
    # Half floats are written as integers, so only a negative number shows that a list holds real ones.
    if declared in _BIT_PATTERNS and kinds <= {int} and min(values, default=0) >= 0:
        return _BIT_PATTERNS[declared]
    if kinds == {int}:
        return _INTEGERS.get(str(settings.get("int")), _INTEGERS["i64"])
    if declared in _FLOATS:
        return _FLOATS[declared]
    # Burn 0.6 declares nothing, but never prints a float32 with more than nine digits.
    return _FLOATS["f32" if all(value is None or float(f"{value:.9g}") == value for value in values) else "f64"]


def listed(values: list[Any], shape: ShapeLike, settings: Mapping[str, Any], path: str) -> Tensor:
    """A null, which is JSON's spelling of every float that isn't finite, becomes NaN."""
    layout, kinds = Layout.row_major(as_shape(shape)), set(map(type, values))
    if not kinds <= {int, float, bool, NoneType}:
        return Tensor(Absent(opaque("object"), "its values are not numbers"), layout)
    name, code = _element(values, kinds, settings)
    if len(values) != layout.size:
        problem = f"its shape needs {layout.size:,} values, but the file gives it {len(values):,}"
        return Tensor(Broken(DTYPES[name], problem), layout)
    if NoneType in kinds:
        values = [math.nan if value is None else value for value in values]
    try:
        data = struct.pack(f"<{len(values)}{code}", *values)
    except (struct.error, OverflowError):
        return Tensor(Broken(DTYPES[name], f"it has a value outside {name}, its record's precision"), layout)
    return stored_tensor(InMemory(path, data), 0, DTYPES[name], shape)
