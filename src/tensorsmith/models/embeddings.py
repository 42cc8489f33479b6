"""A language model's token embedding and its head, which may be one matrix. They are found by their names."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tensorsmith.core.tensor import Tensor
from tensorsmith.models.config import Config, Section, sections
from tensorsmith.sources.view import tie_key

TIE_KEY = "tie_word_embeddings"
_EMBEDDING = r"(.*\.)?(embed_tokens|wte|word_embeddings|shared|embed_in|tok_embeddings|tokens_embed|embeddings)\.weight"
_HEAD = (
    r"(.*\.)?((generator_)?lm_head(\.decoder)?|predictions\.decoder|vocab_projector|embed_out|output_projection)"
    r"\.weight"
)
_TOP_HEADS = ("proj_out.weight", "decoder.weight")  # Whisper's and ModernBERT's. Deeper down, these are other modules
# By model_type.
_HEAD_NAMES = {"gpt_neox": "embed_out.weight", "biogpt": "output_projection.weight", "whisper": "proj_out.weight"}


def is_embedding(name: str) -> bool:
    return bool(re.fullmatch(_EMBEDDING, name))


def is_head(name: str) -> bool:
    return name in _TOP_HEADS or bool(re.fullmatch(_HEAD, name))


def embedding_of(tensors: Mapping[str, Tensor]) -> str | None:
    """Of several, the first with the most rows."""
    names = (name for name, tensor in tensors.items() if tensor.ndim == 2 and is_embedding(name))
    return max(names, key=lambda name: len(tensors[name]), default=None)


def head_of(tensors: Mapping[str, Tensor]) -> str | None:
    return next(filter(is_head, tensors), None)


def head_beside_bias(tensors: Mapping[str, Tensor]) -> str | None:
    """A masked-word model stores the bias of its tied head, which tells the head's name."""
    for module in (name.removesuffix(".bias") for name in tensors if name.endswith(".bias")):
        has_decoder = module.endswith("predictions") or f"{module}.dense.weight" in tensors
        head = f"{module}.decoder.weight" if has_decoder else f"{module}.weight"
        if is_head(head):
            return head
    return None


def usual_head(config: Config) -> str:
    """Of a model that generates text."""
    return _HEAD_NAMES.get(str(config.content.get("model_type")), "lm_head.weight")


def is_tied(tensors: Mapping[str, Tensor], config: Config) -> bool:
    """Whether a head, if the model has one, is its embedding."""
    embedding, head = embedding_of(tensors), head_of(tensors)
    if embedding is None or (head and tensors[head].shape != tensors[embedding].shape):
        return False
    if head and config.value("scale_decoder_outputs") is False:  # T5 1.1, which transformers 5 saves as if tied
        return False
    if (stated := config.value(TIE_KEY)) is not None:
        return bool(stated)
    return head is None or tie_key(tensors[head]) == tie_key(tensors[embedding])


def untie(content: Section) -> None:
    """An edit of a config."""
    for path, section in sections(content):
        if TIE_KEY in section or path in ("", "text_config."):
            section[TIE_KEY] = False
