"""Quantising a matrix without data, to the tensors and the config of compressed-tensors. One row a scheme."""

from __future__ import annotations

import math
import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.engines import kernels
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.cast import values_of
from tensorsmith.sources.computed import ALL, Operand, Output, computed, constant
from tensorsmith.sources.prerequisite import prerequisite
from tensorsmith.sources.team import Team
from tensorsmith.sources.view import View, label, label_for

ROW = 0  # as a block's width
_FLOAT32 = DTYPES["float32"]
_LARGEST_NVFP4 = 448 * 6  # scale times code
_MOST_IN_A_ROW_OF_BLOCKS = 1 << 23  # elements, which are in memory together
_tallying = threading.Lock()


class Encoding(NamedTuple):
    code: str  # as the kernel calls it
    format: str  # as compressed-tensors does
    bits: int
    codes_dtype: str
    block: tuple[int, int]
    strategy: str
    activations: Mapping[str, Any] | None = None  # how the runtime quantises them
    scale_dtype: str | None = None  # or else the weight's own
    narrower_groups: tuple[int, ...] = ()  # that vLLM's kernels take too

    @property
    def has_global_scale(self) -> bool:
        return self.strategy == "tensor_group"


_BY_TOKEN, _BY_GROUP = {"strategy": "token"}, {"strategy": "group", "group_size": 128}
ENCODINGS = {
    "fp8": Encoding("float8", "float-quantized", 8, "float8_e4m3fn", (1, ROW), "channel", _BY_TOKEN),
    "fp8_block": Encoding("float8", "float-quantized", 8, "float8_e4m3fn", (128, 128), "block", _BY_GROUP),
    "w8a8": Encoding("int8", "int-quantized", 8, "int8", (1, ROW), "channel", _BY_TOKEN),
    "w8a16": Encoding("offset int8", "pack-quantized", 8, "int32", (1, 128), "group", narrower_groups=(64, 32)),
    "w4a16": Encoding("offset int4", "pack-quantized", 4, "int32", (1, 128), "group", narrower_groups=(64, 32)),
    "nvfp4": Encoding("nvfp4", "nvfp4-pack-quantized", 4, "uint8", (1, 16), "tensor_group", None, "float8_e4m3fn"),
    "mxfp4": Encoding("mxfp4", "mxfp4-pack-quantized", 4, "uint8", (1, 32), "group", None, "uint8"),
}


def config_section(encoding: Encoding, ignore: list[str]) -> dict[str, Any]:
    shared = {"num_bits": encoding.bits, "type": "int" if "int" in encoding.code else "float", "symmetric": True}
    weights: dict[str, Any] = {**shared, "dynamic": False, "strategy": encoding.strategy}
    if encoding.strategy == "block":
        weights["block_structure"] = list(encoding.block)
    elif encoding.block[1] != ROW:
        weights["group_size"] = encoding.block[1]
    if encoding.scale_dtype:
        weights["scale_dtype"] = f"torch.{encoding.scale_dtype}"
    group = {
        "targets": ["Linear"],
        "format": encoding.format,
        "weights": weights,
        "input_activations": encoding.activations and {**shared, "dynamic": True, **encoding.activations},
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": encoding.format,
        "config_groups": {"group_0": group},
        "ignore": ignore,
        "kv_cache_scheme": None,
    }


def misfit(encoding: Encoding, shape: Shape) -> str | None:
    """Why a matrix of this shape can't be held."""
    (_, width), (height, group) = shape, encoding.block
    if group != ROW and width % group:
        return f"its rows of {width:,} don't divide into groups of {group}"
    if height * width > _MOST_IN_A_ROW_OF_BLOCKS:
        return f"its rows are longer than {_MOST_IN_A_ROW_OF_BLOCKS // height:,}"
    return None


def _not_finite(name: str, data: memoryview, dtype: DType) -> ArgumentError:
    _, _, nans, *_ = kernels.summarize(data, dtype)
    return ArgumentError(
        f"{name} holds {'NaN' if nans else 'infinity'}, which can't be quantised. "
        f"`tensorsmith verify` lists all such tensors."
    )


@dataclass(slots=True, unsafe_hash=True)
class _Quantize:
    """Tallies its error as it goes. Reading the codes again adds to both sums, and leaves their ratio."""

    code: str
    dtype: DType
    block: Shape
    name: str | None = field(compare=False)
    squared_error: float = field(default=0, compare=False)
    squares: float = field(default=0, compare=False)

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        matrix, *others = operands
        (global_scale,) = struct.unpack("<f", others[0]) if others else (1.0,)
        (height, width), (codes, scales) = self.block, outputs
        sums = kernels.quantize(
            matrix, self.dtype.name, extent[0], height, width, self.code, global_scale, codes, scales
        )
        if sums is None:
            raise _not_finite(label_for(self.name), matrix, self.dtype)
        with _tallying:
            self.squared_error += sums[0]
            self.squares += sums[1]

    @property
    def relative_error(self) -> float | None:
        """To three digits, since the sums depend on the order in which threads finish."""
        ratio = self.squared_error / self.squares if self.squares else math.nan
        return float(f"{math.sqrt(ratio):.3g}") if math.isfinite(ratio) else None


def _rounded(value: float, dtype: DType) -> float:
    stored = memoryview(bytearray(dtype.block_bytes))
    kernels.cast(memoryview(struct.pack("<d", value)), DTYPES["float64"], stored, dtype, saturate=False)
    return abs(values_of(stored, dtype)[0])


def _largest_magnitude(weight: View, chunk: memoryview) -> float:
    largest = kernels.largest_magnitude(chunk, weight.dtype.name)
    if not math.isfinite(largest):
        raise _not_finite(label(weight), chunk, weight.dtype)
    return largest


def _global_scale(weights: Sequence[View], team: Team) -> bytes:
    """In the weights' dtype, as compressed-tensors has it, unless that overflows, as float16 often does."""
    largest = max(max(team.scan([weight], partial(_largest_magnitude, weight))) for weight in weights)
    if largest:
        for dtype in (weights[0].dtype, _FLOAT32):
            scale = _rounded(_LARGEST_NVFP4 * _rounded(1 / largest, dtype), dtype)
            if math.isfinite(scale):
                return struct.pack("<f", scale)
    return struct.pack("<f", 1)


def global_scale(weights: Sequence[View]) -> View:
    """NVFP4's, which the weights of one fused layer must share."""
    return prerequisite(_global_scale, weights, _FLOAT32)


def encoded(weight: View, encoding: Encoding, global_scale: View | None) -> dict[str, View]:
    """The parts of a float16, bfloat16 or float32 matrix that fits, by their suffixes."""
    (rows, width), (height, group) = weight.shape, encoding.block
    block = height, group or width
    dtype = DTYPES[encoding.codes_dtype]
    per_word = 8 * dtype.block_bytes // encoding.bits
    operands = [Operand(weight, block)]
    if global_scale is not None:
        operands.append(Operand(global_scale[None], (ALL, ALL)))
    scale_dtype = DTYPES[encoding.scale_dtype] if encoding.scale_dtype else weight.dtype
    codes, scales = computed(
        _Quantize(encoding.code, weight.dtype, block, weight.name),
        operands,
        Output(dtype, (rows, width // per_word), (height, block[1] // per_word)),
        Output(scale_dtype, (-(-rows // height), width // block[1]), (1, 1)),
    )
    parts = {"weight_packed" if per_word > 1 else "weight": codes, "weight_scale": scales}
    if encoding.format == "pack-quantized":
        parts["weight_shape"] = constant(struct.pack("<2q", rows, width), DTYPES["int64"])
    if global_scale is not None:
        parts["weight_global_scale"] = global_scale
    return parts
