"""Tied embeddings. An adapter on one side changes that side alone, so the merged model may need two matrices."""

from __future__ import annotations

from typing import NamedTuple

from tensorsmith.core.tensor import Tensor
from tensorsmith.models import embeddings
from tensorsmith.models.config import Config
from tensorsmith.models.model import Model
from tensorsmith.transforms.lora.adapter import Adapter, Module, Replacement
from tensorsmith.transforms.lora.settings import TASKS

_GENERATING = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")  # the ends of architectures' names
_HEADLESS_TASKS = (*TASKS, "FEATURE_EXTRACTION")


class Tie(NamedTuple):
    embedding: str
    head: str  # which the checkpoint may lack


def architecture_of(config: Config) -> str:
    names = config.content.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _head_of(model: Model, adapter: Adapter) -> str | None:
    config = model.components[0].config
    if head := embeddings.head_of(model) or embeddings.head_beside_bias(model):
        return head
    paths = [module.address.child("weight").path for module in adapter.modules]
    paths += [replacement.address.path for replacement in adapter.replacements]
    if head := next(filter(embeddings.is_head, paths), None):
        return head
    generates = adapter.task == "CAUSAL_LM" or architecture_of(config).endswith(_GENERATING)
    return embeddings.usual_head(config) if generates else None


def tie_of(model: Model, adapter: Adapter) -> Tie | None:
    """None also if the adapted model has no head."""
    embedding = embeddings.embedding_of(model)
    if model.is_pipeline or embedding is None or adapter.task in _HEADLESS_TASKS:
        return None
    head = _head_of(model, adapter) if embeddings.is_tied(model, model.components[0].config) else None
    return Tie(embedding, head) if head else None


def tied_biases(model: Model, tie: Tie | None) -> dict[str, str]:
    """BERT's head has its bias under two names. This leads from the one that goes with the tie to the stored one."""
    if tie is None or not tie.head.endswith(".decoder.weight"):
        return {}
    module = tie.head.removesuffix(".decoder.weight")
    has_one_name = model.components[0].config.content.get("model_type") == "esm"
    return {f"{module}.decoder.bias": f"{module}.bias"} if f"{module}.bias" in model and not has_one_name else {}


class Side(NamedTuple):
    """What an adapter has for the embedding, or for the head."""

    replacement: Replacement | None
    module: Module | None

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those of its module, by role."""
        return self.module.tensors if self.module else {}

    @property
    def has_delta(self) -> bool:
        return bool(self.tensors.keys() - {"tokens"})

    @property
    def has_own_copy(self) -> bool:
        return self.replacement is not None and self.replacement.is_own


def with_shared_matrix(side: Side, other: Side) -> Side:
    """A copy of the one matrix, such as a resized one, is that of both sides."""
    if side.replacement or other.has_own_copy:
        return side
    return side._replace(replacement=other.replacement)


def with_shared_tokens(head: Side, embedding: Side) -> Side:
    """peft lends an embedding's trained tokens to the head, and doesn't save them twice. It lends none back."""
    if "tokens" not in embedding.tensors or "tokens" in head.tensors or head.has_own_copy:
        return head
    module = head.module or embedding.module
    assert module is not None
    return head._replace(module=module._replace(tensors=head.tensors | {"tokens": embedding.tensors["tokens"]}))


def _are_equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return first is second or first.equals(second)


def _have_one_delta(embedding: Module, head: Module) -> bool:
    """As with `ensure_weight_tying`, which itself proves nothing: peft ignores it for many architectures."""
    if embedding.tensors.keys() != {"embedding_down", "embedding_up"} or head.tensors.keys() != {"down", "up"}:
        return False
    down, up = head.tensors["down"], head.tensors["up"]
    if not (embedding.tensors["embedding_up"].T.equals(down) and embedding.tensors["embedding_down"].T.equals(up)):
        return False
    return embedding.scale(len(down)) == head.scale(len(down))


def stays_tied(embedding: Side, head: Side) -> bool:
    """Whether the adapter does the same to both."""
    copies = [side.replacement.tensor if side.replacement else None for side in (embedding, head)]
    if not embedding.has_delta and not head.has_delta:
        return _are_equal(embedding.tensors.get("tokens"), head.tensors.get("tokens")) and _are_equal(*copies)
    if embedding.module is None or head.module is None:
        return False
    return _have_one_delta(embedding.module, head.module) and _are_equal(*copies)
