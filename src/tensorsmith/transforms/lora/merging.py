"""Merging one adapter: its tensors, then the config and the tokenizer."""

from __future__ import annotations

from tensorsmith.core.checkpoint import scope_of
from tensorsmith.models import embeddings, tokenizer
from tensorsmith.models.model import Component, Model
from tensorsmith.storage.places import Place
from tensorsmith.transforms.lora import cautions, config
from tensorsmith.transforms.lora.adapter import read_adapter
from tensorsmith.transforms.lora.applying import Applying
from tensorsmith.transforms.lora.placing import Placing


def with_adapter(model: Model, base: Model, place: Place, strength: float, root: str | None) -> Model:
    """`base` is the model before any adapter."""
    adapter = read_adapter(place, scope_of(model))
    placing = Placing(model, adapter, root)
    applied = Applying(model, base, adapter, placing, strength)
    merged = model.derive(applied.tensors.items()).with_misses(placing.misses())

    def followed(component: Component) -> Component:
        component = component.edited(embeddings.untie) if placing.is_untied else component
        return config.followed(component, model.tensors_of(component), merged.tensors_of(component), adapter)

    merged = merged.with_components(map(followed, model.components))
    merged.merged_files = (*model.merged_files, *adapter.files)
    if adapter.folder is not None and not model.is_pipeline and tokenizer.is_in(adapter.folder):
        merged.tokenizer_folder = adapter.folder
    merged.warnings += (
        *cautions.about_weights(model, adapter, placing),
        *cautions.about_earlier_adapters(model, base, adapter, placing, applied.overwritten),
        *cautions.about_vocabulary(model, merged, adapter),
        *cautions.about_task(merged, adapter),
    )
    return merged
