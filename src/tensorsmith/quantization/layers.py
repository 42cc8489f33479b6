"""What the names of a model's layers say about quantising them for vLLM and transformers."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable

_HEADS = (
    "lm_head|embed_out|output_layer|output_projection|proj_out|score|classifier|cls|pooler|qa_outputs"
    "|vocab_transform|vocab_projector|generator_lm_head|lm_loss|pred_layer|unembedding_projection"
)
_TOWERS = r"\w*(vision|visual|image|audio|speech|projector)\w*|vit|vpm|mlp1|merger|connector|resampler|aligner"
# Why a module stays as it is, by a pattern of one of the words between the dots of its name.
_KEPT = {
    "a vision or audio tower": rf"(^|\.)({_TOWERS})(\.|$)",
    "the head": rf"(^|\.)(({_HEADS})(\.|$)|(output|head|decoder)$)",
    "an embedding": r"embed|(^|\.)(\w+_emb|emb|wte|wpe|shared|relative_attention_bias)$",
    "a norm": r"norm\w*$",
    "a router": r"(^|\.)(router(\.|$)|(gate|gating|wg|shared_expert_gate)$)",
    "used without its layer": r"(^|\.)(dt_proj|x_proj|weights_proj|eh_proj|in_proj_(a|b|ba))$",
}
# Layers that vLLM loads into one matrix, from its models' `packed_modules_mapping` as llm-compressor lists them.
# The first two of a row must be there, and an earlier row wins.
_FUSED = (
    ("b_proj", "f_a_proj", "q_proj", "k_proj", "v_proj", "g_proj"),
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("q_a_proj", "kv_proj"),
    ("wq_a", "wkv_a_with_mqa"),
    ("wq_a", "wkv"),
    ("wk", "weights_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("query", "key", "value"),
)
_EXPERT = re.compile(r"(.*\.experts\.)\d+\.")
_WRAPPERS = r"((model|language_model|thinker)\.)*"  # which libraries add to a composite model's names, or drop
_MIXTURE = "block_sparse_moe"  # which transformers calls `mlp` once it is loaded


def reason_to_keep(module: str) -> str | None:
    return next((reason for reason, pattern in _KEPT.items() if re.search(pattern, module)), None)


def fused_with(module: str, modules: Container[str]) -> tuple[str, ...]:
    """The modules that vLLM makes one layer of, this one included."""
    cut = module.rfind(".") + 1
    parent, leaf = module[:cut], module[cut:]
    for leaves in _FUSED:
        if leaf in leaves and parent + leaves[0] in modules and parent + leaves[1] in modules:
            return tuple([parent + each for each in leaves if parent + each in modules])
    return (module,)


def unit_of(module: str, modules: Container[str]) -> str:
    """Equal for the modules that must be all quantised or all kept: a fused layer, or one layer's experts."""
    expert = _EXPERT.match(module)
    return expert[1] if expert else fused_with(module, modules)[0]


def _ignore_entry(module: str, *, is_composite: bool) -> str:
    """One that matches under whatever name a library gives the module."""
    if reason := reason_to_keep(module):
        return f"re:.*({_KEPT[reason]})"
    if expert := _EXPERT.match(module):  # vLLM asks about the first one's gate_proj, even where that is stored as w1
        module = expert[1]
    is_prefix = module.endswith(".")
    if not (is_prefix or is_composite or _MIXTURE in module):
        return module
    pattern = re.escape(re.sub(f"^{_WRAPPERS}", "", module)).replace(_MIXTURE, f"({_MIXTURE}|mlp)")
    return f"re:{_WRAPPERS}{pattern}{'.*' if is_prefix else '$'}"


def ignore_list(kept: Iterable[str], *, is_composite: bool) -> list[str]:
    """For the config. A head that is tied isn't among the tensors, and so is always listed.

    A name that ends in a dot stands for all that is under it.
    """
    entries = (_ignore_entry(module, is_composite=is_composite) for module in ("lm_head", *kept))
    return list(dict.fromkeys(("lm_head", *entries)))
