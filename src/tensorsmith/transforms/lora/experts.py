"""Adapters of a mixture's fused experts, which peft calls target parameters.

A has the rows of each expert in turn. In B, expert e of E has the columns e, e + E and so on.
The checkpoint may have the experts fused too, or each one's matrices apart.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.sources.mosaic import stacked
from tensorsmith.sources.product import product
from tensorsmith.sources.view import View
from tensorsmith.transforms.lora.adapter import Module
from tensorsmith.transforms.lora.names import Address, Finder

# The matrices of one expert that a fused parameter has, from top to bottom, in each naming.
_MATRICES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}
_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")  # in a module. peft wraps it once for each, in turn


class Experts(NamedTuple):
    parameter: Address
    shape: Shape  # when fused
    names: list[list[str]]  # of each expert's matrices. Only one name, if they are fused

    def orientations(self, down: Shape, up: Shape) -> set[bool]:
        """Whether BA must be transposed. Both or neither may fit."""
        if len(down) != 2 or len(up) != 2 or down[0] != up[1] or not down[0] or down[0] % self.shape[0]:
            return set()
        delta = up[0], down[1]
        return {flag for flag, shape in ((False, delta), (True, delta[::-1])) if shape == self.shape[1:]}

    def deltas(
        self, down: View, up: View, tensors: Mapping[str, Tensor], *, is_transposed: bool
    ) -> Iterator[tuple[str, View]]:
        experts = self.shape[0]
        rank = len(down) // experts
        pairs = [(up[:, number::experts], down[number * rank : (number + 1) * rank]) for number in range(experts)]
        pairs = [(right.T, left.T) for left, right in pairs] if is_transposed else pairs
        if tensors[self.names[0][0]].ndim == 3:
            yield self.names[0][0], stacked([product(left, right) for left, right in pairs])
            return
        for names, (left, right) in zip(self.names, pairs, strict=True):
            rows = len(left) // len(names)
            for number, name in enumerate(names):
                yield name, product(left[number * rows : (number + 1) * rows], right)


def parameter_of(module: Module, finder: Finder, tensors: Mapping[str, Tensor]) -> Address | None:
    """The parameter that it adapts, if its settings name that and not a module."""
    path = re.sub(r"(\.base_layer)+$", "", module.address.path)
    names = module.settings.parameters_of(path) if module.settings else []
    names.sort(key=lambda name: (_ORDER.index(name) if name in _ORDER else 0, name), reverse=True)
    named = (module.address._replace(path=f"{path}.{name}") for name in names)
    outermost_first = [each for each in named if finder.tensor(each) or find_experts(each, finder, tensors)]
    depth = module.address.path.removeprefix(path).count(".")
    return outermost_first[depth] if depth < len(outermost_first) else None


def find_experts(parameter: Address, finder: Finder, tensors: Mapping[str, Tensor]) -> Experts | None:
    if name := finder.tensor(parameter):
        return Experts(parameter, tensors[name].shape, [[name]]) if tensors[name].ndim == 3 else None
    holder, _, fused = parameter.path.rpartition(".")
    for matrices in _MATRICES.get(fused, [(fused,)]):
        paths = ([f"{holder}.{number}.{matrix}.weight" for matrix in matrices] for number in count())
        found = ([finder.tensor(parameter._replace(path=path)) or "" for path in expert] for expert in paths)
        names = list(takewhile(all, found))
        shapes = {tensors[name].shape for expert in names for name in expert}
        if len(shapes) == 1 and len(shape := shapes.pop()) == 2:
            return Experts(parameter, (len(names), len(matrices) * shape[0], shape[1]), names)
    return None
