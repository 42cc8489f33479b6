"""The layouts of a mixture's experts, which differ between a plain model and a quantised one.

Fused, a layer has `experts.gate_up_proj` and `experts.down_proj`, with the expert on the first axis.
Split, each expert has the three matrices of an MLP, as `experts.0.gate_proj.weight`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.mosaic import joined
from tensorsmith.sources.view import after_step

Tensors = Mapping[str, Tensor]

_FUSED = re.compile(r"(.*\.experts\.)(gate_up_proj|down_proj)")
_SPLIT = re.compile(r"(.*\.experts\.)(\d+)\.(gate_proj|up_proj|down_proj)\.weight")
_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

# The types that transformers loads with split experts, by the start of their names.
_SPLIT_TYPES = (
    "llama4", "qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "deepseek_v2", "deepseek_v3", "glm4_moe",
    "glm_moe_dsa", "olmoe", "dots1", "ernie4_5_moe", "hunyuan_v1_moe", "exaone_moe",
)  # fmt: skip


def _has_inputs_first(model_type: str) -> bool:
    """Whether a fused expert is [inputs, outputs], unlike a Linear's weight."""
    return model_type.startswith("llama4")


def _transposed(tensors: Tensors, stored: Tensors) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors.items():
        if _FUSED.fullmatch(name) and tensor.ndim == 3 and f"{name}_blocks" in stored:
            tensor = after_step(tensor, "transposed for gpt_oss", tensor.transpose(0, 2, 1))
        yield name, tensor


def _fused_weight(stem: str, matrices: tuple[str, ...], count: int, tensors: Tensors) -> Tensor:
    names = [[f"{stem}{number}.{matrix}.weight" for matrix in matrices] for number in range(count)]
    if missing := [name for expert in names for name in expert if name not in tensors]:
        raise ArgumentError(f"the experts can't be fused without {missing[0]!r}. Give the model's whole folder.")
    parts = [[tensors[name] for name in expert] for expert in names]
    if unreadable := [part for expert in parts for part in expert if part.source.problem]:
        return unreadable[0]
    experts = [joined([part.T[None] for part in expert], axis=2) for expert in parts]  # each [1, inputs, outputs]
    fused = as_tensor(joined(experts))
    return Tensor(fused.source, fused.layout, None, (*parts[0][0].history, f"fused from {count} experts"))


def _fused(tensors: Tensors, stored: Tensors) -> Iterator[tuple[str, Tensor]]:
    counts: dict[str, int] = {}
    for expert in filter(None, map(_SPLIT.fullmatch, tensors)):
        counts[expert[1]] = max(counts.get(expert[1], 0), int(expert[2]) + 1)
    for name, tensor in tensors.items():
        if not (match := _SPLIT.fullmatch(name)):
            yield name, tensor
        elif count := counts.pop(match[1], 0):
            for fused, matrices in _MATRICES.items():
                yield match[1] + fused, _fused_weight(match[1], matrices, count, tensors)


_AS_PLAIN = {"gpt_oss": _transposed, "llama4": _fused, "llama4_text": _fused}


def as_plain(tensors: Tensors, model_type: str, stored: Tensors) -> Tensors:
    """The tensors decoded from `stored`, as the model expects them once its config says nothing of quantisation."""
    return dict(_AS_PLAIN[model_type](tensors, stored)) if model_type in _AS_PLAIN else tensors


def is_fused(name: str, tensor: Tensor) -> bool:
    """In any model's naming."""
    if tensor.ndim != 3 or not tensor.is_floating_point:
        return False
    return bool(re.search(r"experts?\b|moe\b", name)) and not re.search("bias|conv", name)


def is_split(module: str) -> bool:
    return bool(re.search(r"\.experts\.\d+\.", module))


def must_be_split(model_type: str) -> bool:
    """Whether a quantised model has split experts even where they stay as they are."""
    return model_type.startswith("llama4")


def split(name: str, tensor: Tensor, model_type: str) -> dict[str, Tensor] | None:
    """None for a layout that we don't know."""
    if not model_type.startswith(_SPLIT_TYPES):
        return None
    return apart(name, tensor, has_inputs_first=_has_inputs_first(model_type))


def all_apart(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """With each tensor of fused experts replaced by the split ones."""
    for name, tensor in tensors.items():
        yield from (apart(name, tensor) or {name: tensor}).items()


def apart(name: str, tensor: Tensor, *, has_inputs_first: bool = False) -> dict[str, Tensor] | None:
    """None unless it is a tensor of fused experts."""
    match = _FUSED.fullmatch(name)
    if not match or tensor.ndim != 3 or tensor.shape[0] > tensor.size:
        return None
    stem, matrices = match[1], _MATRICES[match[2]]
    experts = tensor.transpose(0, 2, 1) if has_inputs_first else tensor
    rows, rest = divmod(experts.shape[1], len(matrices))
    if rest:
        return None
    history = (*tensor.history, f"split from {name}")
    weights = {}
    for number, expert in enumerate(experts):
        for place, matrix in enumerate(matrices):
            key, view = f"{stem}{number}.{matrix}.weight", expert[place * rows : (place + 1) * rows]
            weights[key] = Tensor(view.source, view.layout, key, history)
    return weights
