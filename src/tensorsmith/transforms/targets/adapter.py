"""A LoRA of peft's as a GGUF adapter, which llama.cpp applies to a GGUF of its base as it runs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

from tensorsmith.base.text import without_secrets
from tensorsmith.core.checkpoint import scope_of
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, StorageError, some_of
from tensorsmith.models import architectures
from tensorsmith.models.architectures import keys
from tensorsmith.models.architectures.base import Architecture
from tensorsmith.models.architectures.layouts import TRANSPOSED
from tensorsmith.models.architectures.settings import Translation
from tensorsmith.models.architectures.tensors import EMBEDDING, OUTPUT, Slot, path_of, slots_of
from tensorsmith.models.config import CONFIG_FILE, Config
from tensorsmith.models.embeddings import TIE_KEY
from tensorsmith.models.model import Model
from tensorsmith.models.references import place_of
from tensorsmith.models.weights import ADAPTER_CONFIG
from tensorsmith.sources.deferred import rounded
from tensorsmith.sources.expression import evaluated, term
from tensorsmith.sources.view import View
from tensorsmith.storage.places import Place
from tensorsmith.transforms.lora.adapter import Module, Replacement, contents_of
from tensorsmith.transforms.lora.names import Address
from tensorsmith.transforms.lora.settings import Settings
from tensorsmith.transforms.lora.weights import factor

_BASE_KEY = "base_model_name_or_path"
_ROLES = {"magnitude": "DoRA", "up_bias": "a bias", "tokens": "trainable tokens"}  # that llama.cpp lacks


def as_gguf_adapter(model: Model) -> Model:
    config = model.components[0].config
    if config.file is None or config.file.name != ADAPTER_CONFIG or not config.exists:
        raise ArgumentError(
            f"an adapter needs its {ADAPTER_CONFIG}, so give its folder, and no other source. "
            f"To merge it into a model, give that as the source, and the adapter as --lora."
        )
    modules, replacements = contents_of(model, Settings(config.content, config.file))
    base_config = _base_config(model, config.file.parent)
    base = _Base(*architectures.from_config(base_config.content, has_positions=False))
    copies = [base.require_copy(each) for each in replacements if base.has(each.address)]
    pairs = [base.pair_for(module) for module in modules if base.has(module.address)]
    idle = [each.key for each in modules if not base.has(each.address)]
    idle += [str(each.tensor.name) for each in replacements if not base.has(each.address)]
    if not pairs:
        raise ArgumentError(
            f"it adapts only {some_of(idle)}, and llama.cpp's {base.architecture.gguf} has no such part"
        )
    alpha = pairs[0].alpha or 1.0  # llama.cpp would take 0 for no scaling
    tensors = [each for pair in pairs for each in pair.tensors(alpha)]
    metadata = base.architecture.metadata("adapter", {"adapter.type": "lora", "adapter.lora.alpha": alpha})
    notes = [f"{some_of(copies)}, which peft copied from the base"] if copies else []
    notes += [f"{some_of(idle, 1)}, whose part of the base isn't in its GGUF file"] if idle else []
    return model.derive(tensors, metadata, notes=notes).without_folder()


def _base_config(model: Model, folder: Place) -> Config:
    """One beside the adapter, or else that of the model which it names. Only the user may name a URL."""
    own, scope = model.components[0].config, scope_of(model)
    beside = Config(folder / CONFIG_FILE, scope)
    if beside.exists and _BASE_KEY not in own.keys_set:
        return beside
    name, reason = own.content.get(_BASE_KEY), ""
    if "://" in str(name) and _BASE_KEY not in own.keys_set:
        reason = " (a URL in a file is not followed)"
    elif isinstance(name, str) and name:
        named = Config(place_of(name, folder if isinstance(folder, Path) else Path()) / CONFIG_FILE, scope)
        try:
            if named.exists:
                return named
        except StorageError as error:
            reason = f" ({error})"
    raise ArgumentError(
        f"a GGUF adapter depends on its base's config.json, and none was found at "
        f"{without_secrets(str(name))!r}{reason}. "
        f"Give the base's folder as --config {_BASE_KEY}=PATH."
    )


def _only_merged(key: object, reason: str) -> ArgumentError:
    return ArgumentError(
        f"{key!r} {reason}, which llama.cpp can't take from an adapter. "
        f"Merge it instead: give its base as the source, and the adapter as --lora."
    )


class _Pair:
    """A module's two factors."""

    def __init__(self, module: Module, slot: Slot, head_size: int) -> None:
        is_embedding = slot.gguf == EMBEDDING
        down, up = (module.tensors.get(f"embedding_{role}" if is_embedding else role) for role in ("down", "up"))
        outputs, inputs = slot.shape[::-1] if is_embedding else slot.shape
        if down is None or up is None or down.shape[1:] != (inputs,) or up.shape != (outputs, len(down)):
            raise ArgumentError(
                f"the factors of {module.key!r} don't fit the base's weight of {list(slot.shape_in_transformers)}. "
                f"If the base is another model, give its folder as --config {_BASE_KEY}=PATH."
            )
        self._down, self._up, self._slot, self._head_size = down, up, slot, head_size
        self.alpha = module.scale(len(down)) * len(down)

    def tensors(self, alpha: float) -> Iterator[tuple[str, Tensor]]:
        """A file has one alpha, so any other goes into B."""
        down, up, relayout = factor(self._down), factor(self._up), self._slot.module.relayout
        if not math.isclose(self.alpha, alpha):
            up = evaluated(term(up) * (self.alpha / alpha))
        if relayout is not TRANSPOSED:  # peft's factors are a Linear's even then
            up = relayout.to_gguf(up, self._head_size)
        yield f"{self._slot.gguf}.lora_a", _in_place_of(self._down, down.T if self._slot.gguf == EMBEDDING else down)
        yield f"{self._slot.gguf}.lora_b", _in_place_of(self._up, up)


def _in_place_of(stored: Tensor, result: View) -> Tensor:
    return rounded(Tensor(result.source, result.layout, stored.name, stored.history), stored.dtype)


class _Base:
    def __init__(self, architecture: Architecture, translation: Translation) -> None:
        self.architecture, self._translation = architecture, translation
        self._slots = {path: slot for slot in slots_of(architecture, translation) for path in slot.paths}

    def has(self, address: Address) -> bool:
        """Whether the base's own GGUF file keeps that part of the model."""
        path = path_of(address.path, self.architecture)
        return not (self.architecture.is_unused(path) or self.architecture.is_for_images(path))

    def require_copy(self, replacement: Replacement) -> str:
        """peft saves the frozen embedding and head beside their factors. Gives its name."""
        slot, tensor = self._slots.get(path_of(replacement.address.path, self.architecture)), replacement.tensor
        if replacement.is_own or slot is None or slot.gguf not in (EMBEDDING, OUTPUT) or tensor.shape != slot.shape:
            raise _only_merged(tensor.name, "replaces a tensor of the base")
        return str(tensor.name)

    def pair_for(self, module: Module) -> _Pair:
        path = path_of(module.address.child("weight").path, self.architecture)
        slot = self._slots.get(path)
        if lacked := next((kind for role, kind in _ROLES.items() if role in module.tensors), None):
            raise _only_merged(module.key, f"comes with {lacked}")
        if ".experts." in path:
            raise _only_merged(module.key, "adapts a mixture's experts")
        if slot is None or len(slot.shape) != 2 or slot.module.gguf in ("position_embd", "token_types"):
            raise _only_merged(module.key, f"adapts no matrix that {self.architecture.gguf} multiplies by")
        if slot.gguf in (EMBEDDING, OUTPUT) and self._translation.config.get(TIE_KEY):
            raise _only_merged(module.key, "adapts one side of tied embeddings")
        return _Pair(module, slot, self._translation.entries[keys.HEAD_SIZE])
