"""Merging models of which some have a head of their own, and some use their embedding as one."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.models import embeddings
from tensorsmith.models.model import Model
from tensorsmith.sources.view import tie_key


def _is_tied(model: Model) -> bool:
    """transformers loads a stored head that differs from the embedding, whatever the config says."""
    if model.is_pipeline or not embeddings.is_tied(model, model.components[0].config):
        return False
    head, embedding = embeddings.head_of(model), model[str(embeddings.embedding_of(model))]
    return head is None or tie_key(model[head]) == tie_key(embedding) or model[head].equals(embedding)


def _untied(model: Model, head: str) -> Model:
    (component,) = model.components
    if not component.config.exists:  # so that nothing says that the embedding is a head
        return model
    tensors = dict(model.items()) | {head: model[str(embeddings.embedding_of(model))]}
    return model.derive(tensors.items()).with_components([component.edited(embeddings.untie)])


def _headless(model: Model) -> Model:
    head = embeddings.head_of(model)
    return model.derive((name, tensor) for name, tensor in model.items() if name != head)


def matched(models: Sequence[Model]) -> Sequence[Model]:
    """If any has a head of its own, the tied ones lend their embedding. If none has, a stored copy is set aside."""
    are_tied = list(map(_is_tied, models))
    if all(are_tied):
        return list(map(_headless, models))
    pairs = list(zip(models, are_tied, strict=True))
    heads = (embeddings.head_of(model) for model, is_tied in pairs if not is_tied)
    head = next(filter(None, heads), None)
    return [_untied(model, head) if is_tied and head else model for model, is_tied in pairs]


def with_tied_head(merged: Model, template: Model) -> Model:
    """With the copy that was set aside, as the merged embedding."""
    head, embedding = embeddings.head_of(template), embeddings.embedding_of(merged)
    if head is None or head in merged or embedding is None:
        return merged
    return merged.derive([*merged.items(), (head, merged[embedding])])
