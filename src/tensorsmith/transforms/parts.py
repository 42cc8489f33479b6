"""Keeping a quantised weight and its parts together. They are found on opening, before any selection."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorsmith.core.checkpoint import scope_of
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, FormatError, TensorsmithError, some_of
from tensorsmith.formats.base import parsing
from tensorsmith.models.config import SETTINGS_FILES, Config
from tensorsmith.models.model import Component, Model
from tensorsmith.quantization import MAY_HOLD_CODES

if TYPE_CHECKING:
    from tensorsmith.quantization.base import Context, Quantized

# Without any codes, as in one shard of several, these are a reason to ask the config.
_SCALE_ENDINGS = ("_scale", "_scale_inv", ".scales", ".biases", ".SCB", "absmax", "quant_map")


def settings_of(component: Component, model: Model) -> dict[str, Any]:
    """The config's section on quantisation, or else a file of such settings. Empty if there is neither."""
    config = component.config
    if settings := config.quantization:
        return settings
    if config.file is None or component.is_decoded:
        return {}
    files = (Config(config.file.parent / name, scope_of(model)).content for name in SETTINGS_FILES)
    return next(filter(None, files), {})


def _are_likely_codes(names: list[str], tensors: Mapping[str, Tensor]) -> bool:
    """False for a plain model, even with a generator's state or the like, so that it needn't load the schemes."""
    return any(tensors[name].ndim > 1 or tensors[name].is_floating_point or "quant" in name for name in names)


def _suspects(
    model: Model, others: Sequence[Model], copies: dict[str, Tensor] | None
) -> Iterator[tuple[Context, list[str]]]:
    """Each component that may be quantised, with the names of the tensors that may hold its codes."""
    for component in model.components:
        own = model.tensors_of(component)
        candidates = [name for name, tensor in own.items() if tensor.source.dtype.name in MAY_HOLD_CODES]
        has_codes = _are_likely_codes(candidates, own)
        if not has_codes and not any(name.endswith(_SCALE_ENDINGS) for name in own):
            continue
        settings, config = {}, {}
        with suppress(FormatError):  # a damaged config matters only to what needs its values
            settings, config = settings_of(component, model), component.config.content
        if has_codes or settings:
            from tensorsmith.quantization.base import Context

            layers: list[Any] = [own, *others] if copies is None else [copies, own]
            tensors = ChainMap(*layers) if len(layers) > 1 else own
            yield Context(tensors, settings, config, model.metadata, model.origin.foreign_classes), candidates


def _mark(models: Sequence[Model], copies: dict[str, Tensor] | None) -> None:
    """What is left over is known only when every source's schemes have claimed their parts."""
    contexts = []
    for model in models:
        for context, candidates in _suspects(model, [other for other in models if other is not model], copies):
            from tensorsmith.quantization.finding import mark_known, mark_rest

            with parsing(model.origin.path):
                mark_known(context, candidates, copies)
            contexts.append(context)
    for context in contexts:
        mark_rest(context, copies)


def mark_parts(models: Sequence[Model]) -> None:
    """Of sources that a job has just opened. One may have the scales for another's codes."""
    _mark(models, None)


def with_parts_marked(model: Model) -> Model:
    """For tensors that a caller holds, which stay as they are."""
    copies: dict[str, Tensor] = {}
    _mark([model], copies)
    return model.derive((name, copies.get(name, tensor)) for name, tensor in model.items()) if copies else model


def has_parts(model: Model) -> bool:
    return any(tensor.source.part for tensor in model.values())


def refuse_part(tensor: Tensor, action: str) -> None:
    if part := tensor.source.part:
        raise ArgumentError(
            f"{tensor.name!r} is one part of a weight in {part.scheme.label}, with separate codes and scales, "
            f"so {action} would give wrong weights. Add --dequantize."
        )


def group_of(name: str, tensor: Tensor) -> list[str]:
    """The names of all the parts of its weight, as they should be. Its own alone, for a plain tensor."""
    part = tensor.source.part
    if part is None:
        return [name]
    stem = name.removesuffix(part.suffix)
    return [stem + suffix for suffix in part.scheme.suffixes]


def _is_altered(tensor: Tensor) -> bool:
    part = tensor.source.part
    return part is not None and part.layout != tensor.layout


def _incomplete(model: Model) -> Iterator[str]:
    for name, tensor in model.items():
        if tensor.source.part and not all(map(model.__contains__, group_of(name, tensor))):
            yield name


def _require_fit(weight: Quantized) -> None:
    assert weight.scheme.decode is not None
    weight.scheme.decode(weight)
    codes, *others = (weight.tensors[name] for name in weight.names)
    are_untouched = all(other.source.part and not _is_altered(other) for other in others)
    if _is_altered(codes) and are_untouched and any(other.size > 1 for other in others):
        raise ArgumentError("its scales are still those of the old codes")


def _refuse_misfits(model: Model, altered: list[str]) -> None:
    """Parts that were all changed alike, as by joining three layers into one, may still be right."""
    from tensorsmith.quantization.base import Quantized

    for name in altered:
        weight = Quantized.around(name, model)
        assert weight is not None
        if weight.scheme.decode and all(map(model.__contains__, weight.names)):
            try:
                _require_fit(weight)
            except (TensorsmithError, LookupError, TypeError, ValueError, ArithmeticError) as error:
                raise ArgumentError(
                    f"{name!r} was changed apart from the other parts of its quantised weight: {error}. "
                    f"Open the model with dequantize=True, and change the plain weight."
                ) from None


def whole_weights(model: Model) -> Model:
    """With a warning for each way in which parts no longer make up their weights."""
    if incomplete := list(_incomplete(model)):
        missing = [name for name in group_of(incomplete[0], model[incomplete[0]]) if name not in model]
        model = model.with_warning(
            f"{some_of(incomplete)}: only some parts of a quantised weight, which means nothing without "
            f"{some_of(missing)}. For a model that loads, keep all the parts and their names, or add --dequantize."
        )
    if altered := [name for name, tensor in model.items() if _is_altered(tensor)]:
        _refuse_misfits(model, altered)
        model = model.with_warning(
            f"{some_of(altered)}: codes or scales of a quantised weight were changed, which is right only if its "
            f"other parts were changed to match. To change the weight itself, open the model with dequantize=True."
        )
    return model
