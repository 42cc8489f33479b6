"""Tied embeddings. An adapter on one side changes that side alone, so the merged model may need two matrices."""

from __future__ import annotations

from typing import NamedTuple

from tensorsmith.models import embeddings
from tensorsmith.models.config import Config
from tensorsmith.models.model import Model
from tensorsmith.transforms.lora.adapter import Adapter, Module, Replacement

_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")  # the ends of architectures' names
_HEADLESS_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")


class Tie(NamedTuple):
    embedding: str
    head: str  # which the checkpoint may lack


def architecture_of(config: Config) -> str:
    names = config.content.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _named_head(adapter: Adapter) -> str | None:
    paths = [module.address.child("weight").path for module in adapter.modules]
    paths += [replacement.address.path for replacement in adapter.replacements]
    return next(filter(embeddings.is_head, paths), None)


def tie_of(model: Model, adapter: Adapter) -> Tie | None:
    """None also if the adapted model has no head."""
    config = model.components[0].config
    embedding = embeddings.embedding_of(model)
    if model.is_pipeline or embedding is None or not embeddings.is_tied(model, config):
        return None
    task = adapter.settings.task if adapter.settings else None
    if task in _HEADLESS_TASKS:
        return None
    generates = task == "CAUSAL_LM" or architecture_of(config).endswith(_GENERATING)
    head = embeddings.head_of(model) or _named_head(adapter) or (embeddings.usual_head(config) if generates else None)
    return Tie(embedding, head) if head else None


class Side(NamedTuple):
    """What an adapter has for the embedding, or for the head."""

    replacement: Replacement | None
    module: Module | None

    @property
    def has_delta(self) -> bool:
        return self.module is not None and self.module.tensors.keys() != {"tokens"}

    @property
    def has_tokens(self) -> bool:
        return self.module is not None and "tokens" in self.module.tensors

    @property
    def has_own_copy(self) -> bool:
        return self.replacement is not None and self.replacement.is_own


def with_shared(side: Side, other: Side) -> Side:
    """What was done to the one matrix reaches both sides: its resizing, and the training of some tokens."""
    replacement = side.replacement or (None if other.has_own_copy else other.replacement)
    takes_tokens = side.module is None and other.has_tokens and not side.has_own_copy
    return Side(replacement, other.module if takes_tokens else side.module)


def stays_tied(embedding: Side, head: Side, adapter: Adapter) -> bool:
    settings = adapter.settings
    is_ensured = settings is not None and settings.flag("ensure_weight_tying") and not settings.flag("use_dora")
    if is_ensured and embedding.has_delta >= head.has_delta and embedding.has_own_copy >= head.has_own_copy:
        return True
    if embedding.has_delta or head.has_delta:
        return False
    tokens = [side.module.tensors["tokens"] if side.module else None for side in (embedding, head)]
    copies = [side.replacement.tensor if side.replacement else None for side in (embedding, head)]
    return all(a is b or (a is not None and b is not None and a.equals(b)) for a, b in (tokens, copies))
