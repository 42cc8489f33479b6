"""What is left once every scheme has had its turn: parts that must be kept from harm, though we can't decode them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tensorsmith.quantization.base import ACTIVATION_SCALES, ONE_SHARD, Context, Match, Scheme, undecodable
from tensorsmith.quantization.schemes import fp8

# By a part's suffix or its leaf, for files that don't say.
_TELLING_NAMES = {
    "W_q": "HQQ",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "qzeros": "GPTQ or AWQ",
    "g_idx": "GPTQ or AWQ",
    "weight.absmax": "bitsandbytes",
    "weight.quant_map": "bitsandbytes",
    "comfy_quant": "ComfyUI",
    "int_data": "torchao's AffineQuantizedTensor",
    "float8_data": "torchao's AffineQuantizedTensor",
    "packed_weight": "torchao",
}
_SCALES = r"(\w*_)?w?scales?(_\w+)?|zeros?|zero_points?"
_WEIGHT = r"weight(_packed)?$|\.(B|qdata)$"
_WEIGHT_IN_BYTES = r"weight|kernel|\.codes$"  # and not, say, a set of images
_BUFFER = r"(mask|index|ids)$"
_CACHE_SCALES = ("k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale", "k_zero_point", "v_zero_point")
_OF_ACTIVATIONS = (*ACTIVATION_SCALES, *_CACHE_SCALES)
_OF_A_WEIGHT = ("weight_scale", "weight_global_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
_COMFY_MARKER = "scaled_fp8"
_UNSCALED = f"its scales are missing. {ONE_SHARD}"
_LOST = f"it belongs to a quantised weight whose codes are missing. {ONE_SHARD}"


def _modules(names: Sequence[str]) -> dict[str, list[str]]:
    """The suffixes after each stem. A tensor such as `weight.absmax` counts as its weight's neighbour."""
    modules: dict[str, list[str]] = {}
    for name in names:
        start, dot, _ = name.rpartition(".")
        stem = start.removesuffix("weight") if start.rpartition(".")[2] == "weight" else start + dot
        modules.setdefault(stem, []).append(name[len(stem) :])
    return modules


def _telling_label(suffixes: tuple[str, ...]) -> str | None:
    if suffixes[0] == "codes" and "codebooks" in suffixes:
        return "AQLM"
    names = (name for suffix in suffixes for name in (suffix, suffix.rpartition(".")[2]))
    return next(filter(None, map(_TELLING_NAMES.get, names)), None)


def _may_be_a_weight(name: str, context: Context) -> bool:
    tensor = context.tensors[name]
    if tensor.ndim < 2 or re.search(_BUFFER, name):
        return False
    is_named_so = re.search(_WEIGHT, name) or (tensor.itemsize <= 1 and re.search(_WEIGHT_IN_BYTES, name))
    return bool(is_named_so or context.settings)


def _is_uncompressed(stem: str, context: Context) -> bool:
    """compressed-tensors can save a plain weight, beside the scales that it would be quantised with."""
    weight = context.tensors.get(f"{stem}weight")
    is_plain = weight is not None and weight.is_floating_point and weight.itemsize > 1
    return is_plain and context.settings.get("quantization_status") in ("initialized", "calibration", "frozen")


def _around_codes(stem: str, codes: str, others: list[str], context: Context, is_known: bool) -> Scheme | None:
    tensor, method = context.tensors[stem + codes], context.method
    if not is_known:
        return undecodable(str(method), (codes, *others))
    if codes in _OF_ACTIVATIONS or _is_uncompressed(stem, context):
        return None
    if label := _telling_label((codes, *others)):
        return undecodable(label, (codes, *others))
    is_fp8 = tensor.dtype.name in fp8.DTYPE_NAMES
    scales = [suffix for suffix in others if re.fullmatch(_SCALES, suffix.rpartition(".")[2])]
    if scales and not is_fp8 and _may_be_a_weight(stem + codes, context):
        label = f"{tensor.dtype} weights and separate scales ({method or 'an unknown method'})"
        return undecodable(label, (codes, *scales))
    if context.settings and (is_fp8 or (codes == "weight" and tensor.ndim > 1)):
        return undecodable("FP8" if is_fp8 else method or str(tensor.dtype), (codes,), _UNSCALED)
    return None


def _alone(stem: str, suffix: str, context: Context) -> Scheme | None:
    """For a tensor beside no codes, in a model whose config says that it is quantised."""
    tensor, settings = context.tensors[stem + suffix], context.settings
    is_parameter = tensor.ndim == 1 and tensor.size > 1  # some models learn a vector under such a name
    if (suffix in _OF_ACTIVATIONS and not is_parameter) or (suffix in _OF_A_WEIGHT and _is_uncompressed(stem, context)):
        return Scheme("scales of activations", (suffix,), None)
    if suffix == "scales" and (context.method == "awq" or "w_bit" in settings):
        why = "it scales an activation, which a plain model can't do, or else its AWQ codes are in another shard"
        return undecodable("AWQ", (suffix,), why)
    if suffix == "weight" and tensor.shape[1:] == (1,) and tensor.dtype.name == settings.get("bnb_4bit_quant_storage"):
        return undecodable("bitsandbytes", (suffix,), _UNSCALED)
    is_scales = suffix.startswith(("weight_scale", "weight.", "_weight_")) or suffix in (*_OF_A_WEIGHT, "SCB")
    is_scales |= suffix in ("scales", "biases") and "bits" in settings
    is_lost = is_scales and (suffix.startswith("weight.") or f"{stem}weight" not in context.tensors)
    return undecodable(context.method or "scales", (suffix,), _LOST) if is_lost else None


def matches(names: Sequence[str], narrow: set[str], context: Context, *, is_known: bool) -> Iterator[Match]:
    """`names` are of the tensors that no scheme has claimed, and `narrow` of those among them that may hold codes."""
    for name in names:
        if name.rpartition(".")[2] == _COMFY_MARKER:
            yield name.removesuffix(_COMFY_MARKER), Scheme("ComfyUI's marker", (_COMFY_MARKER,), None)
    if not (narrow or context.settings):
        return
    for stem, suffixes in _modules(names).items():
        remaining = [suffix for suffix in suffixes if suffix not in ("bias", _COMFY_MARKER)]
        candidates = [suffix for suffix in remaining if stem + suffix in narrow]
        for codes in sorted(candidates, key=lambda suffix: -context.tensors[stem + suffix].nbytes):
            others = [suffix for suffix in remaining if suffix != codes]
            if codes in remaining and (scheme := _around_codes(stem, codes, others, context, is_known)):
                remaining = [suffix for suffix in remaining if suffix not in scheme.suffixes]
                yield stem, scheme
        for suffix in remaining:
            if context.settings and (scheme := _alone(stem, suffix, context)):
                yield stem, scheme
