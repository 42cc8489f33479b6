"""Applying an adapter to the tensors that it was placed on: first its replacements, then what it adds."""

from __future__ import annotations

import sys

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError
from tensorsmith.models import embeddings
from tensorsmith.models.model import Model
from tensorsmith.sources.deferred import rounded, unrounded
from tensorsmith.sources.mosaic import joined
from tensorsmith.sources.product import product
from tensorsmith.sources.view import View
from tensorsmith.transforms.lora import config, shapes, weights
from tensorsmith.transforms.lora.adapter import Adapter, Module
from tensorsmith.transforms.lora.names import Target
from tensorsmith.transforms.lora.placing import Placing


def is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point and tensor.itemsize < 2


def _starts_with(tensor: Tensor, original: Tensor) -> bool:
    return tensor.ndim > 0 and tensor[: len(original)].equals(rounded(original, tensor.dtype))


class Applying:
    """`base` is the model before any adapter. `strength` multiplies what this one adds, and not what it replaces."""

    def __init__(self, model: Model, base: Model, adapter: Adapter, placing: Placing, strength: float) -> None:
        self._model, self._base, self._adapter, self._placing = model, base, adapter, placing
        self._strength = strength
        self._step = sys.intern(f"merged with {adapter.place.name}")
        self._has_conv1d = shapes.has_conv1d(model)
        self.tensors = dict(model.items())
        self.overwritten: list[str] = []  # the names of what an earlier adapter had changed
        if placing.tie and placing.is_untied:
            self.tensors.setdefault(placing.tie.head, model[placing.tie.embedding])
        for name, replacement in placing.replacements.items():
            self._replace(name, replacement.tensor)
        for name, stored in placing.tied_biases.items():
            if placing.is_untied or name in model:
                self.tensors[name] = self.tensors[stored]
        for target, module in placing.modules.items():
            self._adapt(target, module)
        self._adapt_experts()
        self._keep_ties()

    def _keep_ties(self) -> None:
        """The checkpoint may have other names for the embedding."""
        model, tie = self._model, self._placing.tie
        embedding = embeddings.embedding_of(model)
        if embedding is None or self.tensors[embedding] is model[embedding]:
            return
        group = next((group for group in model.ties if embedding in group), ())
        names = list(filter(embeddings.is_embedding, group))
        if tie and tie.head in model and not self._placing.is_untied:
            names.append(tie.head)
        self.tensors.update(dict.fromkeys(names, self.tensors[embedding]))

    def _store(self, name: str, result: View) -> None:
        before = self.tensors[name]
        history = before.history if self._step in before.history else (*before.history, self._step)
        dtype = DTYPES["bfloat16"] if is_narrow(before) else before.dtype
        self.tensors[name] = rounded(Tensor(result.source, result.layout, name, history), dtype)

    def _misfit(self, key: object, given: str, name: str, shape: Shape) -> ArgumentError:
        return ArgumentError(
            f"{self._adapter.place}: {key!r} has {given}, which doesn't fit {name!r} of {self._model.origin.path}, "
            f"with the shape {list(shape)}. The adapter was made for another model."
        )

    def _require_shape(self, tensor: Tensor, name: str, shape: Shape) -> None:
        if shapes.squeezed(tensor.shape) != shapes.squeezed(shape):
            raise self._misfit(tensor.name, f"the shape {list(tensor.shape)}", name, self.tensors[name].shape)

    # Replacements

    def _replace(self, name: str, tensor: Tensor) -> None:
        if name not in self.tensors:
            self.tensors[name] = self._in_models_dtype(tensor)
        old = self.tensors[name].shape
        may_resize = config.has_a_row_for_each_token(name) or config.is_task_head(name)
        if tensor.shape != old and not (may_resize and shapes.differ_in_rows_only(tensor.shape, old)):
            raise self._misfit(tensor.name, f"the shape {list(tensor.shape)}", name, old)
        kept = self._with_earlier_changes(name, tensor)
        self._store(name, weights.finite(tensor) if kept is None else kept)

    def _in_models_dtype(self, tensor: Tensor) -> Tensor:
        """For a new head."""
        matrices = (each for each in self._model.values() if each.is_floating_point and each.ndim > 1)
        return rounded(tensor, next(matrices, tensor).dtype) if tensor.is_floating_point else tensor

    def _with_earlier_changes(self, name: str, tensor: Tensor) -> View | None:
        """peft saves the base's embedding and head beside their factors. Such a copy must not undo another adapter."""
        is_tied_head = name not in self._base and embeddings.is_head(name)
        stored = embeddings.embedding_of(self._base) if is_tied_head else name
        current, original = self.tensors[name], self._base.get(stored or name)
        if self._model is self._base or original is None or current is original:
            return None
        if not _starts_with(tensor, original):
            self.overwritten.append(name)
            return None
        if len(tensor) <= len(current):
            return current
        return unrounded(joined([current, rounded(tensor[len(current) :], current.dtype)]))

    def _replace_tokens(self, name: str, module: Module) -> None:
        weight, rows = self.tensors[name], module.tensors["tokens"]
        if module.settings is None:
            raise ArgumentError(
                f"{self._adapter.place}: only its adapter_config.json tells which tokens {module.key!r} has"
            )
        numbers = module.settings.tokens_of(module.address.path)
        if rows.shape != (len(numbers), *weight.shape[1:]):
            raise self._misfit(rows.name, f"the shape {list(rows.shape)} for {len(numbers)} tokens", name, weight.shape)
        if outside := [number for number in numbers if not 0 <= number < len(weight)]:
            raise ArgumentError(
                f"{self._adapter.place}: it trains the token {outside[0]}, and {name!r} has only {len(weight):,} rows. "
                f"Merge it into the resized model that it was trained on."
            )
        self._store(name, weights.with_rows_replaced(weight, numbers, weights.factor(rows)))

    # Additions

    def _adapt(self, target: Target, module: Module) -> None:
        name, roles = target.name, module.tensors
        if not self.tensors[name].is_floating_point:
            raise ArgumentError(
                f"{self._model.where}{name!r} is {self.tensors[name].dtype}, so no adapter can be added to it"
            )
        if "tokens" in roles:
            self._replace_tokens(name, module)
        if "diff" in roles:
            self._add(name, roles["diff"], self._strength)
        if "diff_b" in roles:
            self._add(self._bias_of(name, module), roles["diff_b"], self._strength)
        if "down" in roles or "embedding_down" in roles:
            self._add_product(target, module)

    def _add(self, name: str, delta: Tensor, scale: float) -> None:
        self._require_shape(delta, name, self.tensors[name].shape)
        self._store(name, weights.with_added(self.tensors[name], weights.factor(delta), scale))

    def _bias_of(self, weight: str, module: Module) -> str:
        name = weight.removesuffix("weight") + "bias"
        if name not in self.tensors:
            raise ArgumentError(
                f"{self._adapter.place}: the module of {module.key!r} adds a bias, and the model has no {name!r} to "
                f"add it to, so it can't be merged"
            )
        return name

    def _add_product(self, target: Target, module: Module) -> None:
        name, roles, whole = target.name, module.tensors, self.tensors[target.name]
        down, up = (roles[role if role in roles else f"embedding_{role}"] for role in ("down", "up"))
        bands = weights.bands_of(whole, target.bands)
        weight = bands[target.band]
        shape = shapes.of_product(up.shape, down.shape)
        is_transposed = self._has_inputs_first(name, module, shape)
        if not shapes.fits(shape[::-1] if is_transposed else shape, weight.shape):
            raise self._misfit(module.key, f"factors of {list(up.shape)} and {list(down.shape)}", name, whole.shape)
        left, right = (weights.factor(weights.as_matrix(each)) for each in (up, down))
        scale = self._strength * module.scale(len(down))
        result = weights.with_added(weight, product(right.T, left.T) if is_transposed else product(left, right), scale)
        if "magnitude" in roles:
            self._require_shape(roles["magnitude"], name, shape[:1])
            with_lengths = weights.with_column_lengths if is_transposed else weights.with_row_lengths
            result = with_lengths(result, weights.factor(roles["magnitude"]), name)
        if target.bands > 1:
            bands[target.band] = rounded(as_tensor(result), whole.dtype)
            result = unrounded(joined(bands))
        self._store(name, result)
        if "up_bias" in roles:
            self._add(self._bias_of(name, module), roles["up_bias"], scale)

    def _has_inputs_first(self, name: str, module: Module, shape: Shape) -> bool:
        """peft overrules `fan_in_fan_out` by each module's class, so that flag counts only in an unknown model."""
        if "embedding_down" in module.tensors:
            return True
        if self._has_conv1d:
            return shapes.is_conv1d(name)
        if module.settings is None or not module.settings.flag("fan_in_fan_out"):
            return False
        if shape == shape[::-1]:
            return "model_type" not in self._model.components[0].config.content
        return self.tensors[name].shape == shape[::-1]

    def _adapt_experts(self) -> None:
        """peft's versions differ in which way round the factors are. One way holds for a whole adapter."""
        orientations = {False, True}
        for experts, module in self._placing.experts:
            if module.tensors.keys() != {"down", "up"}:
                raise ArgumentError(f"{self._adapter.place}: {module.key!r} is for experts, which take only plain LoRA")
            down, up = module.tensors["down"], module.tensors["up"]
            orientations &= experts.orientations(down.shape, up.shape)
            if not orientations:
                given = f"factors of {list(up.shape)} and {list(down.shape)}"
                raise self._misfit(module.key, given, experts.parameter.path, experts.shape)
        is_gpt_oss = self._model.components[0].config.content.get("model_type") == "gpt_oss"
        is_transposed = orientations.pop() if len(orientations) == 1 else is_gpt_oss
        for experts, module in self._placing.experts:
            left, right = weights.factor(module.tensors["up"]), weights.factor(module.tensors["down"])
            scale = self._strength * module.scale(len(right) // experts.shape[0])
            for name, delta in experts.deltas(right, left, self.tensors, is_transposed=is_transposed):
                self._store(name, weights.with_added(self.tensors[name], delta, scale))
