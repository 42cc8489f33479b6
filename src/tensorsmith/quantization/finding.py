"""Finding a model's quantised weights, and marking their parts. A mark follows its tensor from then on."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from copy import copy

from tensorsmith.base.layout import Layout
from tensorsmith.core.tensor import Tensor
from tensorsmith.quantization import MAY_HOLD_CODES, unknown
from tensorsmith.quantization.base import Context, Match, Scheme
from tensorsmith.quantization.schemes import bitsandbytes, compressed_tensors, fp4, fp8, gptq, mlx, quanto, torchao
from tensorsmith.sources.source import Part

SCHEMES = (fp8, fp4, compressed_tensors, gptq, bitsandbytes, mlx, torchao, quanto)


def is_known(method: str | None) -> bool:
    return method is None or any(method in scheme.METHODS for scheme in SCHEMES)


def _matches(candidates: list[str], context: Context) -> Iterator[Match]:
    schemes = [scheme.match for scheme in SCHEMES if context.method is None or context.method in scheme.METHODS]
    for name in candidates:
        tensor = context.tensors[name]
        if tensor.source.part is None:
            cut = name.rfind(".") + 1
            for match in schemes:
                if found := match(name[:cut], name[cut:], tensor, context):
                    yield found
                    break


class _Marker:
    def __init__(self, context: Context, copies: MutableMapping[str, Tensor] | None) -> None:
        self._tensors, self._copies = context.tensors, copies
        self._parts: dict[Scheme, dict[tuple[str, Layout], Part]] = {}

    def mark(self, matches: Iterator[Match]) -> None:
        last, parts = None, {}
        for stem, scheme in matches:
            if scheme is not last:
                last, parts = scheme, self._parts.setdefault(scheme, {})
            for suffix in scheme.suffixes:
                tensor = self._tensors.get(stem + suffix)
                if tensor is None or tensor.source.part is not None:
                    continue
                if self._copies is not None:
                    tensor = Tensor(copy(tensor.source), tensor.layout, tensor.name, tensor.history)
                    self._copies[stem + suffix] = tensor
                key = suffix, tensor.layout
                tensor.source.part = parts.get(key) or parts.setdefault(key, Part(scheme, suffix, tensor.layout))


def mark_known(context: Context, candidates: list[str], copies: MutableMapping[str, Tensor] | None) -> None:
    """`candidates` name the tensors that may hold codes.

    Tensors that a caller holds are left as they are, if `copies` is given. It must be what `context.tensors` shows.
    """
    _Marker(context, copies).mark(_matches(candidates, context))


def mark_rest(context: Context, copies: MutableMapping[str, Tensor] | None) -> None:
    tensors = context.tensors
    rest = [name for name, tensor in tensors.items() if tensor.source.part is None]
    narrow = {name for name in rest if tensors[name].source.dtype.name in MAY_HOLD_CODES}
    _Marker(context, copies).mark(unknown.matches(rest, narrow, context, is_known=is_known(context.method)))
