"""From marked parts to plain weights."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import NamedTuple

from tensorsmith.base.layout import Layout
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, FormatError, some_of
from tensorsmith.quantization.base import ACTIVATION_SCALES, ONE_SHARD, Quantized
from tensorsmith.quantization.schemes import fp8
from tensorsmith.quantization.steps import FLOAT32
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.source import Broken, Tagged
from tensorsmith.sources.view import View, after_step

_STEP = "dequantised"


class Undecodable(Broken):
    """A weight whose scheme can't be decoded. Unlike a damaged tensor, it isn't mended by leaving it out."""

    __slots__ = ()

    remedy = ""


class Decoded(NamedTuple):
    tensors: dict[str, Tensor]
    notes: list[str]
    is_changed: bool


def was_decoded(tensor: Tensor) -> bool:
    return any(step.startswith(_STEP) for step in tensor.history)


def _failure(problem: object) -> View:
    return View(Undecodable(FLOAT32, str(problem).removesuffix(".")), Layout((), ()))


def _values(weight: Quantized) -> View:
    assert weight.scheme.decode is not None
    try:
        return weight.scheme.decode(weight)
    except (ArgumentError, FormatError) as error:
        return _failure(error)
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:  # from values that the file gave
        return _failure(f"its {weight.scheme.label} settings are damaged ({error!r:.200})")


def _weight(weight: Quantized, codes: Tensor) -> Tensor:
    name, values = weight.name, _values(weight)
    if name != codes.name and name in weight.tensors and weight.tensors[name].source.part is None:
        values = _failure("another tensor has the name that it takes when it is decoded")
    history = (*codes.history, sys.intern(f"{_STEP} from {weight.scheme.label}"))
    return Tensor(values.source, values.layout, codes.name if name == codes.name else name, history)


def _without_parts(tensor: Tensor) -> Tensor:
    """GGUF's blocks and PyTorch's quantised tensors hold their own scales."""
    if tensor.source.tag == "quantized":
        return after_step(tensor, _STEP, Tensor(Tagged(tensor.source, None), tensor.layout))
    if tensor.source.dtype.kind != "quantized":
        return tensor
    try:
        return after_step(tensor, _STEP, deferred_cast(tensor, FLOAT32))
    except ArgumentError as error:
        return Tensor(_failure(error).source, tensor.layout, tensor.name)


def decoded(tensors: Mapping[str, Tensor]) -> Decoded:
    """Every quantised weight as float32. One that can't be decoded fails only if it is selected."""
    results: dict[str, Tensor] = {}
    dropped: list[str] = []
    is_changed = False
    for name, tensor in tensors.items():
        part = tensor.source.part
        if part is None:
            result = results.setdefault(name, _without_parts(tensor))
            is_changed |= result is not tensor
            continue
        is_changed = True
        scheme, stem = part.scheme, name.removesuffix(part.suffix)
        if scheme.decode is None or part.suffix in ACTIVATION_SCALES:
            dropped.append(name)
        elif part.suffix == scheme.suffixes[0]:
            result = _weight(Quantized(scheme, stem, tensors), tensor)
            results[str(result.name)] = result
        elif stem + scheme.suffixes[0] not in tensors:
            problem = (
                f"it is a part of a weight in {scheme.label}, whose codes {stem + scheme.suffixes[0]!r} are missing. "
                f"{ONE_SHARD}"
            )
            results[name] = Tensor(_failure(problem).source, tensor.layout, name)
    unscaled = [name for name, tensor in results.items() if tensor.source.dtype.name in fp8.DTYPE_NAMES and tensor.size]
    notes = []
    if unscaled:
        notes.append(f"the decoding of {some_of(unscaled)}, for which no scales were found")
    if dropped:
        notes.append(f"{some_of(dropped)}, which only a quantised model uses")
    return Decoded(results, notes, is_changed)
