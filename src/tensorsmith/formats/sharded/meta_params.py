"""The whole shapes of a Llama's tensors, from `params.json`, by the arithmetic of Meta's and Mistral's model code."""

from __future__ import annotations

import re
from collections.abc import Collection
from math import inf
from typing import Any, NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.errors import FormatError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.sharded.files import unsupported

PARAMS = "params.json"
EMBEDDING, QUERY = "tok_embeddings.weight", "layers.0.attention.wq.weight"
RELEASE_ADVICE = "Use the model's Hugging Face release, whose tensors are whole."

_OWN_PARAMS_ADVICE = f"Use the {PARAMS} that came with the model."
_LAYER = r"layers\.(\d+)\."
_KEYS_AND_VALUES = ("attention.wk.weight", "attention.wv.weight")
# These fuse or stack their matrices, or keep scales for each rank, so a shape doesn't say how the pieces fit.
_OTHER_KINDS = {
    "moe_args": "Llama 4",
    "moe": "a mixture of experts, such as Mixtral",
    "vision_args": "a vision model",
    "vision_model": "a vision model",
    "vision_encoder": "a vision model",
    "vision_chunk_size": "a vision model",
    "quantization_args": "a quantised model",
}


def contradiction(folder: Input, cause: str) -> FormatError:
    return folder.error(f"{PARAMS} contradicts the consolidated files: {cause}. {_OWN_PARAMS_ADVICE}")


def _refuse_other_kinds(folder: Input, settings: dict[str, Any]) -> None:
    signs = {f"{key} in {PARAMS}": kind for key, kind in _OTHER_KINDS.items() if settings.get(key) not in (None, -1)}
    signs |= {name: "a quantised model" for name in folder.names if name.startswith("fp8_scales_")}
    if signs:
        sign, kind = next(iter(signs.items()))
        raise unsupported(
            folder, f"this is {kind}, as {sign} shows, and tensorsmith can't join its ranks' files. {RELEASE_ADVICE}"
        )


class Params(NamedTuple):
    folder: Input
    dim: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden_dim: int
    vocabulary: int | None  # Llama 1 and 2 leave it to the tokenizer

    @classmethod
    def read(cls, folder: Input) -> Params:
        if PARAMS not in folder.names:
            raise unsupported(
                folder,
                f"the consolidated files are a model that is split among ranks, and {PARAMS}, which says how they fit "
                f"together, is missing. Put the one that came with them in the folder.",
            )
        file = folder.child(PARAMS)
        settings = file.json()
        if not isinstance(settings, dict):
            raise file.error("it should hold a JSON object")
        _refuse_other_kinds(folder, settings)

        def size(key: str, default: int | None = None) -> int:
            value = default if settings.get(key) is None else settings[key]
            if type(value) is not int or value <= 0:
                raise file.error(f"{key} should be a positive integer. {_OWN_PARAMS_ADVICE}")
            return value

        dim, heads, multiple = size("dim"), size("n_heads"), size("multiple_of", 256)
        multiplier = settings.get("ffn_dim_multiplier") or 1
        if type(multiplier) not in (int, float) or not 0 < multiplier < inf:
            raise file.error(f"ffn_dim_multiplier should be a positive number. {_OWN_PARAMS_ADVICE}")
        hidden = int(multiplier * (8 * dim // 3))
        return cls(
            folder,
            dim,
            size("n_layers"),
            heads,
            size("n_kv_heads", heads),
            size("head_dim", dim // heads),
            size("hidden_dim", -(-hidden // multiple) * multiple),
            None if settings.get("vocab_size") in (None, -1) else size("vocab_size"),
        )

    def require_layers(self, names: Collection[str]) -> None:
        if lacking := [name for name in (EMBEDDING, QUERY) if name not in names]:
            raise unsupported(
                self.folder,
                f"the consolidated files lack {some_of(lacking)}, so they aren't a Llama with Meta's names, and "
                f"nothing says how they fit together. Export the model with the framework that trained it.",
            )
        numbers = {int(match[1]) for name in names if (match := re.match(_LAYER, name))}
        if not len(numbers) == max(numbers) + 1 == self.layers:
            raise contradiction(self.folder, f"it has n_layers = {self.layers}, and they have {len(numbers)} layers")

    def world_size(self, query: Shape) -> int:
        """From one rank's piece of the query matrix, which has some of the heads."""
        rows = self.heads * self.head_dim
        if query[1:] != (self.dim,) or not query[0] or rows % query[0] or query[0] % self.head_dim:
            raise contradiction(self.folder, f"it makes {QUERY!r} {(rows, self.dim)}, and a rank has {query}")
        return rows // query[0]

    def with_vocabulary(self, embedding: Shape, world: int) -> Params:
        """A piece of the embedding shows the vocabulary only if it is cut by columns, and so has every row."""
        if self.vocabulary is not None:
            return self
        if len(embedding) == 2 and embedding[1] * world == self.dim:
            return self._replace(vocabulary=embedding[0])
        raise unsupported(
            self.folder,
            f"{PARAMS} gives no vocab_size, so nothing says whether each rank's {embedding} of {EMBEDDING!r} is a "
            f"piece or a copy. Set vocab_size there to the number of tokens.",
        )

    def shape_of(self, name: str) -> Shape | None:
        """None for a name that the model doesn't have."""
        dim, hidden = self.dim, self.hidden_dim
        if not (layer := re.match(_LAYER, name)):
            table = (self.vocabulary or 0, dim)
            return {EMBEDDING: table, "output.weight": table, "norm.weight": (dim,)}.get(name)
        return {
            "attention.wq.weight": (self.heads * self.head_dim, dim),
            "attention.wk.weight": (self.kv_heads * self.head_dim, dim),
            "attention.wv.weight": (self.kv_heads * self.head_dim, dim),
            "attention.wo.weight": (dim, self.heads * self.head_dim),
            "feed_forward.w1.weight": (hidden, dim),
            "feed_forward.w2.weight": (dim, hidden),
            "feed_forward.w3.weight": (hidden, dim),
            "attention_norm.weight": (dim,),
            "ffn_norm.weight": (dim,),
        }.get(name[layer.end() :])

    def copies_of(self, name: str, world: int) -> int:
        """With more ranks than key heads, as in the 405B model on 16, neighbouring ranks hold the same head."""
        is_repeated = name.endswith(_KEYS_AND_VALUES) and world % self.kv_heads == 0
        return world // self.kv_heads if is_repeated else 1
