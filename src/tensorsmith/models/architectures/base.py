"""What an architecture is: a table of tensors, and one of settings. Each is read in both directions."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from tensorsmith.formats.gguf.entries import typed
from tensorsmith.formats.gguf.keys import ARCHITECTURE, TYPE
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.architectures.layouts import SAME, Relayout
from tensorsmith.models.architectures.settings import Setting

HEAD = "lm_head"


class Module(NamedTuple):
    """A weight and perhaps a bias, under both runtimes' names."""

    path: str  # in transformers, without the prefix. It may have {layer} and {expert}
    gguf: str  # without `blk.N.`
    relayout: Relayout = SAME
    bias: bool | str = False  # or the config's key that says whether it has one
    axes: str | None = None  # if they are not those that its GGUF name has in shapes.py


class Architecture(NamedTuple):
    model_type: str  # as transformers calls it
    gguf: str  # as llama.cpp does
    class_name: str
    prefix: str  # of all paths but the head's
    modules: Sequence[Module]
    settings: Sequence[Setting]  # in order, as one may need an earlier one's result
    defaults: Mapping[str, object]  # of transformers, for what a config may leave out
    spellings: Mapping[str, str] = MappingProxyType({})  # other names that checkpoints have, as arguments of re.sub
    unused: str | None = None  # a pattern for the tensors of a head that the runtime doesn't compute
    other_modalities: str | None = None  # a pattern for those of an image encoder, which it keeps in another file
    lost: str | None = None  # what the way back can't restore, in words

    def is_unused(self, path: str) -> bool:
        return bool(self.unused and re.fullmatch(self.unused, path))

    def is_for_images(self, path: str) -> bool:
        return bool(self.other_modalities and re.fullmatch(self.other_modalities, path))

    def metadata(self, kind: str, entries: Mapping[str, object]) -> dict[str, Value]:
        """For a file of this `general.type`, with each entry in the type that llama.cpp reads it in."""
        metadata: dict[str, object] = {ARCHITECTURE: self.gguf, TYPE: kind}
        for key, value in entries.items():
            metadata[key if key.startswith(("tokenizer.", "adapter.")) else f"{self.gguf}.{key}"] = value
        return {key: typed(key, value, self.gguf) for key, value in metadata.items()}


def in_each_layer(start: str, *modules: Module) -> list[Module]:
    return [module._replace(path=f"{start}.{{layer}}.{module.path}") for module in modules]
