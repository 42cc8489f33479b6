"""Merging LoRA adapters into a model's weights."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError
from tensorsmith.models.model import Model
from tensorsmith.storage.places import Place


def with_adapters(model: Model, *, lora: Sequence[Place], lora_scale: Sequence[float], root: str | None) -> Model:
    """One after another. If an adapter fits several subtrees, such as a model and its EMA, `root` tells which."""
    if len(lora_scale) not in (0, len(lora)) and not (lora and len(lora_scale) == 1):
        raise ArgumentError(
            f"--lora-scale was given {counted(len(lora_scale), 'time')} for {counted(len(lora), 'adapter')}. "
            f"Give it once for all of them, or once for each --lora."
        )
    if not lora:
        return model
    from tensorsmith.transforms.lora.merging import with_adapter

    strengths = lora_scale if len(lora_scale) == len(lora) else [*lora_scale, 1.0][:1] * len(lora)
    for place, strength in zip(lora, strengths, strict=True):
        model = with_adapter(model, place, strength, root)
    return model
