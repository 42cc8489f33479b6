"""Keeping a quantised weight and its parts together. They are found on opening, before any selection."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorsmith.core.checkpoint import scope_of
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, FormatError, TensorsmithError, some_of
from tensorsmith.formats.base import parsing
from tensorsmith.models.config import QUANTIZATION_FILES, QUANTIZATION_KEYS, Config, sections
from tensorsmith.models.model import Component, Model
from tensorsmith.quantization import MAY_HOLD_CODES


def settings_of(component: Component, model: Model) -> dict[str, Any]:
    """The config's section on quantisation, or else a file of such settings. Empty if there is neither."""
    config = component.config
    for _, section in sections(config.content):
        for key in QUANTIZATION_KEYS:
            if section.get(key) and isinstance(section[key], dict):
                return dict(section[key])
    if config.file is None or component.is_decoded:
        return {}
    files = (Config(config.file.parent / name, scope_of(model)).content for name in QUANTIZATION_FILES[:3])
    return next(filter(None, files), {})


def _candidates(tensors: Mapping[str, Tensor]) -> list[str]:
    """Empty for a plain model, even with a generator's state or the like, so that it needn't load the schemes."""
    names = [name for name, tensor in tensors.items() if tensor.source.dtype.name in MAY_HOLD_CODES]
    is_likely = any(tensors[name].ndim > 1 or tensors[name].is_floating_point or "quant" in name for name in names)
    return names if is_likely else []


def _mark(model: Model, others: Sequence[Model], copies: dict[str, Tensor] | None) -> None:
    for component in model.components:
        own = model.tensors_of(component)
        if not (candidates := _candidates(own)):
            continue
        from tensorsmith.quantization.base import Context
        from tensorsmith.quantization.finding import mark

        settings, config = {}, {}
        with suppress(FormatError):  # a damaged config matters only to what needs its values
            settings, config = settings_of(component, model), component.config.content
        layers: list[Any] = [own, *others] if copies is None else [copies, own]
        tensors = ChainMap(*layers) if len(layers) > 1 else own
        with parsing(component.origin.path):
            mark(Context(tensors, settings, config, model.metadata, model.origin.foreign_classes), candidates, copies)


def mark_parts(models: Sequence[Model]) -> None:
    """Of sources that a job has just opened. One may have the scales for another's codes."""
    for model in models:
        _mark(model, [other for other in models if other is not model], None)


def with_parts_marked(model: Model) -> Model:
    """For tensors that a caller holds, which stay as they are."""
    copies: dict[str, Tensor] = {}
    _mark(model, (), copies)
    return model.derive((name, copies.get(name, tensor)) for name, tensor in model.items()) if copies else model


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


def _parted(model: Model) -> Iterator[str]:
    for name, tensor in model.items():
        if tensor.source.part and not all(map(model.__contains__, group_of(name, tensor))):
            yield name


def _refuse_misfits(model: Model, altered: list[str]) -> None:
    """Parts that were all changed alike, as by joining three layers into one, may still be right."""
    from tensorsmith.quantization.base import Quantized

    for name in altered:
        weight = Quantized.around(name, model)
        assert weight is not None
        if weight.scheme.decode and all(map(model.__contains__, weight.names)):
            try:
                weight.scheme.decode(weight)
            except TensorsmithError as error:
                raise ArgumentError(
                    f"{name!r} was changed apart from the other parts of its quantised weight: {error}. "
                    f"Open the model with dequantize=True, and change the plain weight."
                ) from None


def whole_weights(model: Model) -> Model:
    """With a warning for each way in which parts no longer make up their weights."""
    if parted := list(_parted(model)):
        missing = [name for name in group_of(parted[0], model[parted[0]]) if name not in model]
        model = model.with_warning(
            f"{some_of(parted)}: only some parts of a quantised weight, which means nothing without "
            f"{some_of(missing)}. For a model that loads, keep all the parts and their names, or add --dequantize."
        )
    if altered := [name for name, tensor in model.items() if _is_altered(tensor)]:
        _refuse_misfits(model, altered)
        model = model.with_warning(
            f"{some_of(altered)}: codes or scales of a quantised weight were changed, which is right only if its "
            f"other parts were changed to match. To change the weight itself, open the model with dequantize=True."
        )
    return model
