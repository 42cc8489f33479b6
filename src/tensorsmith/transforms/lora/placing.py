"""Matching all of an adapter's keys with a model's tensors."""

from __future__ import annotations

from functools import partial

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError
from tensorsmith.models import embeddings
from tensorsmith.models.model import Miss, Model
from tensorsmith.transforms.lora import tying
from tensorsmith.transforms.lora.adapter import Adapter, Module, Replacement
from tensorsmith.transforms.lora.config import is_task_head
from tensorsmith.transforms.lora.experts import Experts, find_experts, parameter_of
from tensorsmith.transforms.lora.names import Address, Finder, Target
from tensorsmith.transforms.lora.tying import Side


class Placing:
    def __init__(self, model: Model, adapter: Adapter, root: str | None) -> None:
        self._model, self._adapter = model, adapter
        self._config = model.components[0].config
        self.tie = tying.tie_of(model, adapter)
        self.is_untied = False
        names = dict.fromkeys([*model, *(self.tie or ())])
        self.finder = Finder(names, str(self._config.content.get("model_type")), root)
        self.replacements: dict[str, Replacement] = {}
        self.modules: dict[Target, Module] = {}
        self.experts: list[tuple[Experts, Module]] = []
        self._unplaced: dict[str, Address] = {}  # by key
        for replacement in adapter.replacements:
            self._place_replacement(replacement)
        for module in adapter.modules:
            self._place_module(module)
        self._settle_tie()

    def _shared_embedding(self, address: Address) -> str | None:
        """An encoder and a decoder have their own names for the one that the checkpoint has."""
        is_shared = self._config.content.get("is_encoder_decoder") and embeddings.is_embedding(address.path)
        return embeddings.embedding_of(self._model) if is_shared else None

    def _place_replacement(self, replacement: Replacement) -> None:
        address, key = replacement.address, str(replacement.tensor.name)
        name = self.finder.tensor(address) or self._shared_embedding(address)
        name = name or (address.path if is_task_head(address.path) else None)
        if name is None:
            self._unplaced[key] = address
            return
        earlier = self.replacements.setdefault(name, replacement)
        if earlier is not replacement and not earlier.tensor.equals(replacement.tensor):
            raise self._doubled(str(earlier.tensor.name), key, name)

    def _place_module(self, module: Module) -> None:
        parameter = parameter_of(module)
        if parameter and (experts := find_experts(parameter, self.finder, self._model)):
            self.experts.append((experts, module))
            return
        address = parameter or module.address.child("weight")
        name = self.finder.tensor(address) or self._shared_embedding(address)
        name = name or (address.path if address.path in self.replacements else None)  # of a new head
        target = Target(name) if name else None if parameter else self.finder.fused(module.address)
        if target is None:
            self._unplaced[module.key] = address
        elif (earlier := self.modules.setdefault(target, module)) is not module:
            raise self._doubled(earlier.key, module.key, target.name)

    def _doubled(self, key: str, other: str, name: str) -> ArgumentError:
        return ArgumentError(
            f"{self._adapter.place}: {key!r} and {other!r} are both for the model's {name!r}, and one tensor can't "
            f"compute what both do. If this model is one part of a pipeline, give the whole pipeline."
        )

    def _side(self, name: str) -> Side:
        return Side(self.replacements.get(name), self.modules.get(Target(name)))

    def _set_side(self, name: str, side: Side) -> None:
        self.replacements.pop(name, None)
        self.modules.pop(Target(name), None)
        if side.replacement:
            self.replacements[name] = side.replacement
        if side.module:
            self.modules[Target(name)] = side.module

    def _settle_tie(self) -> None:
        """If it holds, only the embedding is left to change."""
        if self.tie is not None:
            embedding, head = map(self._side, self.tie)
            embedding, head = tying.with_shared(embedding, head), tying.with_shared(head, embedding)
            self.is_untied = not tying.stays_tied(embedding, head, self._adapter)
            self._set_side(self.tie.embedding, embedding)
            self._set_side(self.tie.head, head if self.is_untied else Side(None, None))
        if self._config.content.get("is_encoder_decoder"):
            side = self._side(embeddings.embedding_of(self._model) or "")
            if self.is_untied or side.has_delta or side.has_own_copy:
                raise ArgumentError(
                    f"{self._adapter.place}: it changes the embedding or the head apart from the others that share "
                    f"that matrix. An encoder-decoder model can't be untied, so it can't be merged exactly."
                )

    def misses(self) -> dict[tuple[str, str], Miss | None]:
        """A key that finds nothing here may yet in another source."""
        adapter = self._adapter
        keys = [str(each.tensor.name) for each in adapter.replacements] + [each.key for each in adapter.modules]
        return {
            (f"lora {adapter.place}", key): Miss(True, partial(self._explain, key)) if key in self._unplaced else None
            for key in keys
        }

    def _explain(self, key: str) -> str:
        address, adapter = self._unplaced[key], self._adapter
        total = len(adapter.modules) + len(adapter.replacements)
        message = (
            f"{adapter.place}: {key!r} finds no weight in {self._model.origin.path}. In all, {len(self._unplaced):,} "
            f"of its {counted(total, 'module')} find none. {self.finder.hint(address)}"
        )
        parts = {module.address.part for module in self.modules.values()}
        if not parts or address.part is None or address.part in parts:
            return message
        return (
            f"{message} To merge the adapter without its {address.part}, first write a copy: "
            f"tensorsmith convert {adapter.place} part.safetensors --exclude '{address.prefix}*'"
        )
