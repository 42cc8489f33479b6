"""A model's main stack of layers, which is what a layer_range counts in."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from tensorsmith.errors import ArgumentError
from tensorsmith.models.layers import LAYER, is_computed, role_of
from tensorsmith.models.model import Model


class Stack(NamedTuple):
    model: Model
    prefix: str
    layers: list[list[str]]  # each as the names of its tensors, after the layer's number
    others: list[str]  # the model's tensors outside it


class Layer(NamedTuple):
    stack: Stack
    number: int

    @property
    def parts(self) -> frozenset[str]:
        """The tensors that a library looks for in it."""
        return frozenset(end for end in self.stack.layers[self.number] if not is_computed(f".{end}"))

    def names(self, start: str) -> dict[str, str]:
        """Its tensors' own names, by those that they have after `start`."""
        return {start + end: f"{self.stack.prefix}{self.number}.{end}" for end in self.stack.layers[self.number]}


def layers_of(stack: Stack) -> list[Layer]:
    return [Layer(stack, number) for number in range(len(stack.layers))]


def is_tower(text: str) -> bool:
    """Whether a stack, or a section of a config, is for images or sound."""
    return role_of(text) in ("vision", "audio")


def _main_prefix(model: Model) -> str:
    sizes = Counter[str]()
    for match in filter(None, map(LAYER.match, model)):
        sizes[match[1]] += model[match.string].size
    if not sizes or model.is_pipeline or model.components[0].config.content.get("is_encoder_decoder"):
        raise ArgumentError(
            f"{model.where}layer_range needs a model with one stack of numbered layers. "
            f"List it under models, without a range."
        )
    return max(sizes, key=lambda prefix: (not is_tower(prefix), sizes[prefix]))


def main_stack(model: Model) -> Stack:
    """The largest that is no tower."""
    prefix = _main_prefix(model)
    layers: dict[int, list[str]] = {}
    others = []
    for name in model:
        match = LAYER.match(name)
        if match and match[1] == prefix:
            layers.setdefault(int(match[2]), []).append(name[match.end() :])
        else:
            others.append(name)
    if max(layers) >= len(layers):
        raise ArgumentError(
            f"{model.where}the layers of {prefix}* aren't numbered from 0 without gaps. Mend that with --rename."
        )
    return Stack(model, prefix, [layers[number] for number in range(len(layers))], others)
