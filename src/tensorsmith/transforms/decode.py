"""Reading quantised and sparse tensors as plain ones.

This comes before selection, since a filter for a weight seldom matches its scales.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, TensorsmithError
from tensorsmith.formats.base import parsing
from tensorsmith.models.config import QUANTIZATION_KEYS, Config, Section, sections
from tensorsmith.models.model import Component, Model


def _settings(config: Config) -> dict[str, Any]:
    """The config's section on quantisation, or an empty one."""
    with parsing(config.file):
        found = (section.get(key) for _, section in sections(config.content) for key in QUANTIZATION_KEYS)
        return dict(next(filter(None, found), {}))


def _forget_quantization(content: Section) -> None:
    for _, section in sections(content):
        for key in QUANTIZATION_KEYS:
            section.pop(key, None)


def mark_scaled(models: Sequence[Model]) -> None:
    """Tag the FP8 tensors that mean nothing without their scales, which may be in another of the sources."""
    for model in models:
        if not any(tensor.source.dtype.name.startswith("float8") for tensor in model.values()):
            continue
        from tensorsmith.quantization.decoding import tag_scaled

        names = model if len(models) == 1 else {name for each in models for name in each}
        for component in model.components:
            is_declared = False
            with suppress(TensorsmithError):  # a damaged config matters only to what needs its values
                is_declared = bool(_settings(component.config))
            tag_scaled(model.tensors_of(component), names, is_declared=is_declared)


def refuse_scaled(tensor: Tensor, action: str) -> None:
    if tensor.source.tag == "scaled":
        raise ArgumentError(
            f"{tensor.name!r} is {tensor.dtype} with separate scales, so {action} would give wrong weights. "
            f"Add --dequantize."
        )


def densified(model: Model, *, densify: bool) -> Model:
    for tensor in model.values() if densify else ():
        if tensor.source.tag == "sparse":  # it reads as dense already; this allows writing it so
            tensor.source.tag = None
    return model


def dequantized(model: Model, *, dequantize: bool) -> Model:
    if not dequantize:
        return model
    from tensorsmith.quantization.decoding import decoded

    tensors: dict[str, Tensor] = {}
    components: list[Component] = []
    notes: list[str] = []
    for component in model.components:
        result = decoded(model.tensors_of(component), _settings(component.config), model.where)
        tensors.update(result.tensors)
        notes += result.notes
        components.append(
            component.edited(_forget_quantization)._replace(is_decoded=True) if result.is_changed else component
        )
    return model.derive(tensors.items(), notes=notes).with_components(components)
