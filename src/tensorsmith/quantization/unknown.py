"""What is left once every scheme has had its turn: parts that must be kept from harm, though we can't decode them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tensorsmith.quantization.base import ACTIVATION_SCALES, Context, Match, Scheme, undecodable
from tensorsmith.quantization.schemes import fp8

# By a part's leaf, for files that don't say.
_TELLING_LEAVES = {
    "W_q": "HQQ",
    "codebooks": "AQLM",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "qzeros": "GPTQ or AWQ",
    "g_idx": "GPTQ or AWQ",
    "absmax": "bitsandbytes",
    "quant_map": "bitsandbytes",
    "comfy_quant": "ComfyUI",
    "int_data": "torchao's AffineQuantizedTensor",
    "float8_data": "torchao's AffineQuantizedTensor",
    "packed_weight": "torchao",
}
_SCALES = r"(\w*_)?w?scales?(_\w+)?|zeros?|zero_points?"
_WEIGHT = r"weight|kernel|\.(B|codes|qdata)$"  # and not, say, a set of images
_CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale", "k_zero_point", "v_zero_point")
_LOST = "it belongs to a quantised weight whose codes are missing. If this is one shard, give the model's whole folder"


def _modules(names: Sequence[str]) -> dict[str, list[str]]:
    """The suffixes after each stem. A tensor such as `weight.absmax` counts as its weight's neighbour."""
    modules: dict[str, list[str]] = {}
    for name in names:
        start, dot, _ = name.rpartition(".")
        stem = start.removesuffix("weight") if start.rpartition(".")[2] == "weight" else start + dot
        modules.setdefault(stem, []).append(name[len(stem) :])
    return modules


def _around_codes(stem: str, codes: str, others: list[str], context: Context, is_known: bool) -> Scheme | None:
    tensor, method = context.tensors[stem + codes], context.method
    leaves = [suffix.rpartition(".")[2] for suffix in (codes, *others)]
    if codes == "scaled_fp8":
        return Scheme("ComfyUI's marker", (codes,), None)
    if not is_known:
        return undecodable(str(method), (codes, *others))
    if label := next(filter(None, map(_TELLING_LEAVES.get, leaves)), None):
        return undecodable(label, (codes, *others))
    is_fp8 = tensor.dtype.name in fp8.DTYPE_NAMES
    if is_fp8 and context.settings:
        why = "its scales are missing. If this is one shard, give the model's whole folder"
        return undecodable("FP8", (codes,), why)
    scales = [suffix for suffix in others if re.fullmatch(_SCALES, suffix.rpartition(".")[2])]
    if scales and tensor.ndim > 1 and not is_fp8 and (context.settings or re.search(_WEIGHT, stem + codes)):
        label = f"{tensor.dtype} weights and separate scales ({method or 'an unknown method'})"
        return undecodable(label, (codes, *scales))
    return None


def _alone(suffix: str, has_weight: bool, context: Context) -> Scheme | None:
    """For a float beside no codes, in a model whose config says that it is quantised."""
    is_uncompressed = has_weight and context.settings.get("quantization_status") in ("frozen", "calibration")
    if suffix in (*ACTIVATION_SCALES, *_CACHE_SCALES) or (is_uncompressed and suffix.startswith("weight_")):
        return Scheme("scales of activations", (suffix,), None)
    if suffix == "scales" and context.method == "awq":
        why = "it scales an activation, which a plain model can't do, or else its AWQ codes are in another shard"
        return undecodable("AWQ", (suffix,), why)
    is_scales = suffix.startswith(("weight_scale", "weight_global_scale", "weight.")) or suffix == "SCB"
    is_scales |= suffix in ("scales", "biases") and "bits" in context.settings
    return undecodable(context.method or "scales", (suffix,), _LOST) if is_scales and not has_weight else None


def matches(names: Sequence[str], narrow: set[str], context: Context, *, is_known: bool) -> Iterator[Match]:
    """`names` are of the tensors that no scheme has claimed, and `narrow` of those among them that may hold codes."""
    for stem, suffixes in _modules(names).items():
        remaining = [suffix for suffix in suffixes if suffix != "bias"]
        candidates = [suffix for suffix in remaining if stem + suffix in narrow]
        for codes in sorted(candidates, key=lambda suffix: -context.tensors[stem + suffix].nbytes):
            others = [suffix for suffix in remaining if suffix != codes]
            if codes in remaining and (scheme := _around_codes(stem, codes, others, context, is_known)):
                remaining = [suffix for suffix in remaining if suffix not in scheme.suffixes]
                yield stem, scheme
        for suffix in remaining if context.settings else ():
            if scheme := _alone(suffix, "weight" in remaining, context):
                yield stem, scheme
