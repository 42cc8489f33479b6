"""Every tensor that a model of some architecture and sizes has, under both runtimes' names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.layout import Shape
from tensorsmith.models.architectures import keys
from tensorsmith.models.architectures.base import HEAD, Architecture, Module
from tensorsmith.models.architectures.layouts import TRANSPOSED
from tensorsmith.models.architectures.settings import Translation
from tensorsmith.models.architectures.shapes import lengths_of, shape_of

EMBEDDING, OUTPUT = "token_embd.weight", "output.weight"
HEAD_WEIGHT = f"{HEAD}.weight"
# What a task's class, a model with images, torch.compile or DistributedDataParallel put before a path.
_PREFIXES = re.compile(r"((model|language_model|transformer|bert|_orig_mod|module)\.)*")


class Slot(NamedTuple):
    """One tensor in llama.cpp, which for experts is several in transformers."""

    gguf: str
    shape: Shape
    module: Module
    pattern: str  # of its paths

    @property
    def is_stack(self) -> bool:
        return "{expert}" in self.pattern

    @property
    def paths(self) -> Iterator[str]:
        """Without the architecture's prefix."""
        return (self.pattern.format(expert=number) for number in range(self.shape[0] if self.is_stack else 1))

    @property
    def shape_in_transformers(self) -> Shape:
        if self.is_stack:
            return self.shape[1:]
        return self.shape[::-1] if self.module.relayout is TRANSPOSED else self.shape


def slots_of(architecture: Architecture, model: Translation) -> list[Slot]:
    """The head is among them even if it is tied."""
    layers, lengths = model.entries[keys.LAYERS], lengths_of(model.entries)
    limits.ENTRIES.check(layers * (len(architecture.modules) + lengths["experts"]), "the model's settings")
    slots = []
    for layer in (None, *range(layers)):
        modules = (each for each in architecture.modules if ("{layer}" in each.path) == (layer is not None))
        for module in modules:
            name = module.gguf if layer is None else f"blk.{layer}.{module.gguf}"
            path, shape = module.path.replace("{layer}", str(layer)), shape_of(module, lengths)
            slots.append(Slot(f"{name}.weight", shape, module, f"{path}.weight"))
            has_bias = model.config.get(module.bias) if isinstance(module.bias, str) else module.bias
            if has_bias:
                slots.append(Slot(f"{name}.bias", shape[:1], module, f"{path}.bias"))
    return slots


def path_of(name: str, architecture: Architecture) -> str:
    """A checkpoint's name for a tensor, as the architecture's table has it."""
    path = _PREFIXES.sub("", name, count=1)
    for pattern, replacement in architecture.spellings.items():
        path = re.sub(pattern, replacement, path)
    return path


def name_of(path: str, architecture: Architecture) -> str:
    return path if path == HEAD_WEIGHT else architecture.prefix + path
