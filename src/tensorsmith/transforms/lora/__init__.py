"""Merging LoRA adapters into a model's weights."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError
from tensorsmith.models.model import Model
from tensorsmith.storage.places import Place


def with_adapters(model: Model, *, lora: Sequence[Place], lora_scale: Sequence[float], root: str | None) -> Model:
    """One after another. If an adapter fits several subtrees, such as a model and its EMA, `root` tells which."""
    strengths = _strengths(lora_scale, len(lora))
    if not lora:
        return model
    from tensorsmith.transforms.lora.merging import with_adapter

    base = model
    for place, strength in zip(lora, strengths, strict=True):
        model = with_adapter(model, base, place, strength, root)
    return model


def _strengths(given: Sequence[float], count: int) -> list[float]:
    if not given:
        return [1.0] * count
    if len(given) == count:
        return list(given)
    if len(given) == 1 and count:
        return [given[0]] * count
    raise ArgumentError(
        f"--lora-scale was given {counted(len(given), 'time')} for {counted(count, 'adapter')}. "
        f"Give it once for all of them, or once for each --lora."
    )
