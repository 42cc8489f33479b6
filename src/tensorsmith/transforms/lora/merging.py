"""Merging one adapter: its replacements, then what it adds, then the config and the tokenizer."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from functools import cached_property

from tensorsmith.base.layout import Shape
from tensorsmith.core.checkpoint import scope_of
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models import embeddings, tokenizer
from tensorsmith.models.model import Component, Model
from tensorsmith.sources.deferred import rounded, unrounded
from tensorsmith.sources.mosaic import joined
from tensorsmith.sources.product import product
from tensorsmith.sources.view import View
from tensorsmith.storage.places import Place
from tensorsmith.transforms.lora import config, weights
from tensorsmith.transforms.lora.adapter import Adapter, Module, Replacement, read_adapter
from tensorsmith.transforms.lora.experts import parameter_of
from tensorsmith.transforms.lora.names import Target
from tensorsmith.transforms.lora.placing import Placing
from tensorsmith.transforms.lora.tying import architecture_of

_CONV1D = r"(.*\.)?(c_attn|q_attn|c_proj|c_fc)\.weight"  # GPT-2's linear layers, whose weights are [in, out]


def with_adapter(model: Model, place: Place, strength: float, root: str | None) -> Model:
    """`strength` multiplies what the adapter adds, and not what it replaces."""
    adapter = read_adapter(place, scope_of(model))
    placing = Placing(model, adapter, root)
    tensors = _Merger(model, adapter, placing, strength).merged()
    merged = model.derive(tensors.items()).with_misses(placing.misses())

    def followed(component: Component) -> Component:
        component = component.edited(embeddings.untie) if placing.is_untied else component
        return config.followed(component, model.tensors_of(component), merged.tensors_of(component), adapter)

    merged = merged.with_components(map(followed, model.components))
    merged.merged_files = (*model.merged_files, *adapter.files)
    if adapter.folder is not None and not model.is_pipeline and tokenizer.is_in(adapter.folder):
        merged.tokenizer_folder = adapter.folder
    for warning in _warnings(model, adapter, placing):
        merged = merged.with_warning(warning)
    return merged


def _warnings(model: Model, adapter: Adapter, placing: Placing) -> Iterator[str]:
    unscaled = (each for each in adapter.modules if each.settings is None and "alpha" not in each.tensors)
    if any(each.address.part is None and "down" in each.tensors for each in unscaled):
        yield (
            f"{adapter.place} doesn't state its alpha, so alpha / rank is taken as 1. "
            f"If it was trained with another ratio, give that as --lora-scale."
        )
    own = model.components[0].config
    is_task = adapter.settings is not None and adapter.settings.task != "None"
    has_unnamed_head = placing.tie is None and not is_task and architecture_of(own).endswith("ForMaskedLM")
    is_embedding_adapted = Target(embeddings.embedding_of(model) or "") in placing.modules
    if has_unnamed_head and is_embedding_adapted and embeddings.is_tied(model, own):
        yield f"{adapter.place} changes the embedding, and so now the masked-word head too, which is tied to it."
    if names := [target.name for target in placing.modules if _is_narrow(model.get(target.name))]:
        yield f"{some_of(names)}: 8-bit floats would round the adapter away, so these become bfloat16."


def _is_narrow(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point and tensor.itemsize < 2


class _Merger:
    def __init__(self, model: Model, adapter: Adapter, placing: Placing, strength: float) -> None:
        self._model, self._adapter, self._placing, self._strength = model, adapter, placing, strength
        self._tensors = dict(model.items())
        self._step = sys.intern(f"merged with {adapter.place.name}")

    def merged(self) -> dict[str, Tensor]:
        placing, tensors, tie = self._placing, self._tensors, self._placing.tie
        if tie and placing.is_untied:
            tensors[tie.head] = tensors[tie.embedding]
        for name, replacement in placing.replacements.items():
            self._replace(name, replacement)
        for target, module in placing.modules.items():
            self._adapt(target, module)
        self._adapt_experts()
        for name in self._followers():
            tensors[name] = tensors[embeddings.embedding_of(self._model) or name]
        return tensors

    def _followers(self) -> list[str]:
        """The other names that the checkpoint has for an embedding that has changed."""
        placing, embedding = self._placing, embeddings.embedding_of(self._model)
        if embedding is None or self._tensors[embedding] is self._model[embedding]:
            return []
        names = [
            name for group in self._model.ties if embedding in group for name in group if embeddings.is_embedding(name)
        ]
        is_head_stored = placing.tie is not None and not placing.is_untied and placing.tie.head in self._model
        return [*names, placing.tie.head] if placing.tie and is_head_stored else names

    def _store(self, name: str, result: View) -> None:
        before = self._tensors[name]
        history = before.history if self._step in before.history else (*before.history, self._step)
        dtype = DTYPES["bfloat16"] if _is_narrow(before) else before.dtype
        self._tensors[name] = rounded(Tensor(result.source, result.layout, name, history), dtype)

    def _misfit(self, key: object, given: str, name: str, shape: Shape) -> ArgumentError:
        return ArgumentError(
            f"{self._adapter.place}: {key!r} has {given}, which doesn't fit {name!r} of {self._model.origin.path}, "
            f"with the shape {list(shape)}. The adapter was made for another model."
        )

    def _require_shape(self, tensor: Tensor, name: str, shape: Shape) -> None:
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise self._misfit(tensor.name, f"the shape {list(tensor.shape)}", name, self._tensors[name].shape)

    def _replace(self, name: str, replacement: Replacement) -> None:
        tensor = replacement.tensor
        if name not in self._tensors:  # a new head, which takes the model's dtype
            floats = (each for each in self._model.values() if each.is_floating_point and each.ndim > 1)
            self._tensors[name] = rounded(
                tensor, next(floats, tensor).dtype if tensor.is_floating_point else tensor.dtype
            )
        old = self._tensors[name].shape
        may_resize = config.has_a_row_for_each_token(name) or config.is_task_head(name)
        if tensor.shape != old and not (
            may_resize and tensor.size and (tensor.ndim, tensor.shape[1:]) == (len(old), old[1:])
        ):
            raise self._misfit(tensor.name, f"the shape {list(tensor.shape)}", name, old)
        self._store(name, tensor)

    def _adapt(self, target: Target, module: Module) -> None:
        name, roles = target.name, module.tensors
        if not self._tensors[name].is_floating_point:
            raise ArgumentError(
                f"{self._model.where}{name!r} is {self._tensors[name].dtype}, so no adapter can be added to it"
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
        self._require_shape(delta, name, self._tensors[name].shape)
        self._store(name, weights.with_added(self._tensors[name], weights.factor(delta), scale))

    def _bias_of(self, weight: str, module: Module) -> str:
        name = weight.removesuffix("weight") + "bias"
        if name not in self._tensors:
            raise ArgumentError(
                f"{self._adapter.place}: the module of {module.key!r} adds a bias, and the model has no {name!r} to "
                f"add it to, so it can't be merged"
            )
        return name

    def _replace_tokens(self, name: str, module: Module) -> None:
        weight, rows = self._tensors[name], module.tensors["tokens"]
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

    def _scale(self, module: Module, rank: int) -> float:
        if module.settings is not None:
            return self._strength * module.settings.scale((parameter_of(module) or module.address).path, rank)
        alpha = module.tensors.get("alpha")
        return self._strength if alpha is None else self._strength * float(as_tensor(weights.factor(alpha))) / rank

    @cached_property
    def _has_conv1d(self) -> bool:
        attentions = (tensor for name, tensor in self._model.items() if name.endswith("attn.c_attn.weight"))
        return any(tensor.ndim == 2 and tensor.shape[1] == 3 * tensor.shape[0] for tensor in attentions)

    def _has_inputs_first(self, name: str, module: Module, shape: Shape) -> bool:
        """peft overrules `fan_in_fan_out` by each module's class, so that flag counts only in an unknown model."""
        if "embedding_down" in module.tensors:
            return True
        if self._has_conv1d or not (module.settings and module.settings.flag("fan_in_fan_out")):
            return self._has_conv1d and bool(re.fullmatch(_CONV1D, name))
        is_known = "model_type" in self._model.components[0].config.content
        return self._tensors[name].shape == shape[::-1] and not (is_known and shape == shape[::-1])

    def _add_product(self, target: Target, module: Module) -> None:
        name, roles, whole = target.name, module.tensors, self._tensors[target.name]
        down, up = (roles[role if role in roles else f"embedding_{role}"] for role in ("down", "up"))
        rows = len(whole) // target.bands if whole.ndim else 0
        bands = (
            [whole[band * rows : (band + 1) * rows] for band in range(target.bands)] if target.bands > 1 else [whole]
        )
        weight = bands[target.band]
        shape = (*up.shape[:1], *down.shape[1:])
        is_transposed = self._has_inputs_first(name, module, shape)
        have_one_rank = (
            min(up.ndim, down.ndim, weight.ndim) >= 2
            and down.size
            and _squeezed(up.shape[1:]) == _squeezed(down.shape[:1])
        )
        if not have_one_rank or _trimmed(shape[::-1] if is_transposed else shape) != _trimmed(weight.shape):
            raise self._misfit(module.key, f"factors of {list(up.shape)} and {list(down.shape)}", name, whole.shape)
        left, right = (weights.factor(weights.as_matrix(each)) for each in (up, down))
        scale = self._scale(module, len(down))
        result = weights.with_added(weight, product(right.T, left.T) if is_transposed else product(left, right), scale)
        if "magnitude" in roles:
            self._require_shape(roles["magnitude"], name, shape[:1])
            with_lengths = weights.with_column_lengths if is_transposed else weights.with_row_lengths
            result = with_lengths(result, weights.factor(roles["magnitude"]), name)
        bands[target.band] = rounded(as_tensor(result), whole.dtype)
        self._store(name, unrounded(joined(bands)) if target.bands > 1 else result)
        if "up_bias" in roles:
            self._add(self._bias_of(name, module), roles["up_bias"], scale)

    def _adapt_experts(self) -> None:
        """peft's versions differ in which way round the factors are. One way holds for a whole adapter."""
        orientations = {False, True}
        for experts, module in self._placing.experts:
            down, up = module.tensors["down"], module.tensors["up"]
            orientations &= experts.orientations(down.shape, up.shape)
            if not orientations or len(module.tensors) > 2:
                given = f"factors of {list(up.shape)} and {list(down.shape)}"
                raise self._misfit(module.key, given, experts.parameter.path, experts.shape)
        is_gpt_oss = self._model.components[0].config.content.get("model_type") == "gpt_oss"
        is_transposed = is_gpt_oss if is_gpt_oss in orientations else not is_gpt_oss
        for experts, module in self._placing.experts:
            left, right = weights.factor(module.tensors["up"]), weights.factor(module.tensors["down"])
            scale = self._scale(module, len(right) // experts.shape[0])
            for name, delta in experts.deltas(right, left, self._tensors, is_transposed=is_transposed):
                self._store(name, weights.with_added(self._tensors[name], delta, scale))


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _trimmed(shape: Shape) -> Shape:
    """A convolution of one pixel is a matrix."""
    return (*shape[:2], *_squeezed(shape[2:]))
