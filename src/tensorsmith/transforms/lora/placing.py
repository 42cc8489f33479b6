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
from tensorsmith.transforms.lora.tying import Side, Tie


class Placing:
    def __init__(self, model: Model, adapter: Adapter, root: str | None) -> None:
        self._model, self._adapter = model, adapter
        self._config = model.components[0].config
        self.tie = tying.tie_of(model, adapter)
        self.tied_biases = tying.tied_biases(model, self.tie)
        self.is_untied = False
        names = dict.fromkeys([*model, *(self.tie or ()), *self.tied_biases])
        self._finder = Finder(names, str(self._config.content.get("model_type")), root)
        self.replacements: dict[str, Replacement] = {}
        self.modules: dict[Target, Module] = {}
        self.experts: list[tuple[Experts, Module]] = []
        self._unplaced: dict[str, Address] = {}  # by key
        for replacement in adapter.replacements:
            self._place_replacement(replacement)
        for module in adapter.modules:
            self._place_module(module)
        if self.tie is not None:
            self._settle(self.tie)
        if self._config.content.get("is_encoder_decoder"):
            self._refuse_split_sharing()

    def _find(self, address: Address) -> str | None:
        """An encoder and a decoder have their own names for the one embedding that the checkpoint has."""
        is_shared = self._config.content.get("is_encoder_decoder") and embeddings.is_embedding(address.path)
        return self._finder.tensor(address) or (embeddings.embedding_of(self._model) if is_shared else None)

    def _place_replacement(self, replacement: Replacement) -> None:
        address, key = replacement.address, str(replacement.tensor.name)
        name = self._find(address) or (address.path if is_task_head(address.path) else None)
        if name is None:
            self._unplaced[key] = address
            return
        name = self.tied_biases.get(name, name)
        earlier = self.replacements.setdefault(name, replacement)
        if earlier is not replacement and not earlier.tensor.equals(replacement.tensor):
            raise self._doubled(str(earlier.tensor.name), key, name)

    def _target_of(self, weight: Address, module: Module) -> Target | None:
        if name := self._find(weight):
            return Target(name)
        if weight.path in self.replacements:  # of a new head
            return Target(weight.path)
        return self._finder.fused(module.address)

    def _place_module(self, module: Module) -> None:
        weight = module.address.child("weight")
        if parameter := parameter_of(module, self._finder, self._model):
            weight, module = parameter, module._replace(address=parameter)  # as the patterns of ranks name it
            if experts := find_experts(parameter, self._finder, self._model):
                self.experts.append((experts, module))
                return
        target = self._target_of(weight, module)
        if target is None:
            self._unplaced[module.key] = weight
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

    def _settle(self, tie: Tie) -> None:
        """If it holds, only the embedding is left to change."""
        embedding, head = map(self._side, tie)
        embedding, head = tying.with_shared_matrix(embedding, head), tying.with_shared_matrix(head, embedding)
        head = tying.with_shared_tokens(head, embedding)
        self.is_untied = not tying.stays_tied(embedding, head)
        self._set_side(tie.embedding, embedding)
        self._set_side(tie.head, head if self.is_untied else Side(None, None))

    def _refuse_split_sharing(self) -> None:
        if self._config.content.get("model_type") == "whisper":  # whose encoder has no tokens
            return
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

    def _hint(self, address: Address) -> str:
        if "blk.0.attn_norm.weight" not in self._model:
            return self._finder.hint(address)
        from tensorsmith.models.architectures import advice_for_gguf_names

        return f"The model has llama.cpp's names and row order. {advice_for_gguf_names(self._model.metadata)}"

    def _explain(self, key: str) -> str:
        address, adapter = self._unplaced[key], self._adapter
        total = len(adapter.modules) + len(adapter.replacements)
        message = (
            f"{adapter.place}: {key!r} finds no weight in {self._model.origin.path}. In all, {len(self._unplaced):,} "
            f"of its {counted(total, 'module')} can't be placed. {self._hint(address)}"
        )
        placed = {module.address.part for module in self.modules.values()}
        absent = {each.prefix: each.part for each in self._unplaced.values() if each.part and each.part not in placed}
        if not placed or not absent:
            return message
        options = " ".join(f"--exclude '{prefix}*'" for prefix in absent)
        return (
            f"{message} To merge the adapter without its {' and '.join(absent.values())}, first write a copy: "
            f"tensorsmith convert {adapter.place} part.safetensors {options}"
        )
