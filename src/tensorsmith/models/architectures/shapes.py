"""The shape that llama.cpp demands of each tensor, by its name and the model's settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorsmith.base.layout import Shape
from tensorsmith.models.architectures import keys
from tensorsmith.models.architectures.base import Module

# Outermost first. Any other weight is a norm's, and has the model's width.
_AXES = {
    "token_embd": "vocabulary width",
    "output": "vocabulary width",
    "position_embd": "context width",
    "token_types": "token_types width",
    "attn_q": "queries width",
    "attn_k": "keys width",
    "attn_v": "keys width",
    "attn_qkv": "queries_keys_values width",
    "attn_output": "width queries",
    "attn_q_norm": "head",
    "attn_k_norm": "head",
    "ffn_gate": "inner width",
    "ffn_up": "inner width",
    "ffn_down": "width inner",
    "ffn_gate_inp": "experts width",
    "ffn_gate_exps": "experts expert_inner width",
    "ffn_up_exps": "experts expert_inner width",
    "ffn_down_exps": "experts width expert_inner",
}


def lengths_of(entries: Mapping[str, Any]) -> dict[str, int]:
    """Of each kind of axis."""
    head, inner = entries[keys.HEAD_SIZE], entries[keys.INNER]
    query_rows, key_rows = head * entries[keys.HEADS], head * entries.get(keys.KV_HEADS, entries[keys.HEADS])
    return {
        "vocabulary": entries[keys.VOCABULARY],
        "width": entries[keys.WIDTH],
        "context": entries[keys.CONTEXT],
        "token_types": entries.get(keys.TOKEN_TYPES, 0),
        "head": head,
        "queries": query_rows,
        "keys": key_rows,
        "queries_keys_values": query_rows + 2 * key_rows,
        "inner": inner,
        "twice_inner": 2 * inner,
        "experts": entries.get(keys.EXPERTS, 0),
        "expert_inner": entries.get(keys.EXPERT_INNER, inner),
    }


def shape_of(module: Module, lengths: Mapping[str, int]) -> Shape:
    """Of its weight. A bias has the first axis."""
    return tuple(lengths[axis] for axis in (module.axes or _AXES.get(module.gguf, "width")).split())
