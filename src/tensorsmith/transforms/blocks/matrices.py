"""A model as llama-quantize sees it: the matrices that it quantises, their kinds and their order."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Container
from contextlib import suppress

from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.formats.gguf import llama_cpp
from tensorsmith.formats.gguf.keys import ARCHITECTURE
from tensorsmith.models.model import Model
from tensorsmith.transforms.blocks.mixes import Mix, Position, Traits, type_for

_OUTPUT = "output.weight"
_KINDS = {
    "output": re.compile(r"^output\.weight$"),
    "embedding": re.compile(r"^(per_layer_)?token_embd\.weight$"),
    "attn_v": re.compile(r"attn_(v|qkv|kv_b)\.weight"),
    "attn_k": re.compile(r"attn_k\.weight"),
    "attn_output": re.compile(r"attn_output\.weight"),
    "ffn_down": re.compile(r"ffn_down"),
}
_PASSED_OVER = re.compile(
    r"(_norm|ffn_gate_inp|shortconv\.conv|attn_rel_b)\.weight|^(position_embd|token_types)\.weight$"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight|altup|laurel|per_layer_model_proj|ssm_conv1d"
    r"|\.(position_embd|rel_pos|patch_embd|patch_merger)|sam\.(pos_embd|neck\.|net_)"
)
_LAYERS_OF_70B = {"llama": 80, "llama-embed": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


def kind_of(name: str) -> str:
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(name)), "other")


def is_embedding_or_output(name: str) -> bool:
    return kind_of(name) in ("embedding", "output")


def is_quantized_by_mixes(name: str, tensor: Tensor) -> bool:
    is_matrix = any(length > 1 for length in tensor.shape[:-1])
    return is_matrix and name.endswith("weight") and not _PASSED_OVER.search(name)


def _setting(model: Model, key: str, default: int) -> int:
    """The first layer's, where each has its own."""
    with suppress(LookupError, TypeError, ValueError):
        value = model.metadata_value(f"{model.metadata[ARCHITECTURE]}.{key}")
        value = json.loads(value) if isinstance(value, str) else value
        return int(value[0] if isinstance(value, list) else value)
    return default


def _traits(model: Model, layers: int, *, has_imatrix: bool) -> Traits:
    architecture = model.metadata.get(ARCHITECTURE, "")
    heads = _setting(model, "attention.head_count", 0)
    groups = _setting(model, "attention.head_count_kv", heads)
    is_first_llama = architecture.startswith("llama") and heads == groups  # whose 80 layers make it the 65B
    return Traits(
        is_falcon=architecture == "falcon",
        is_70b=_LAYERS_OF_70B.get(architecture) == layers and not is_first_llama,
        experts=_setting(model, "expert_count", 0),
        heads_per_group=heads // groups if groups else 0,
        has_imatrix=has_imatrix,
    )


def types_in_mix(model: Model, mix: Mix, overridden: Container[str], *, has_imatrix: bool) -> dict[str, str]:
    """By name, before the fallbacks. The `overridden` aren't counted, so the later ones of their kind move up."""
    layers = _setting(model, "block_count", 1 + max(map(llama_cpp.layer_of, model), default=0))
    traits = _traits(model, layers, has_imatrix=has_imatrix)
    value_count = sum(kind_of(name) == "attn_v" for name in model)
    seen: Counter[str] = Counter()
    types = {}
    for name in sorted(model, key=llama_cpp.file_order):
        if name in overridden or not is_quantized_by_mixes(name, model[name]):
            continue
        kind = kind_of(name)
        if kind == "embedding" and _OUTPUT not in model:
            kind = "output"
        is_by_layer = kind == "ffn_down" and traits.experts > 1  # since a layer may have several
        number = llama_cpp.layer_of(name) if is_by_layer else seen[kind]
        types[name] = type_for(mix, kind, Position(number, value_count if kind == "attn_v" else layers, traits))
        if kind == "output" and model[name].shape[-1] % DTYPES[mix.usual_type].block_size:
            types[name] = "q8_0"
        seen[kind] += 1
    return types
