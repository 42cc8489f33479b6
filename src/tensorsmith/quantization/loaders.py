"""Which schemes transformers loads for which models. It fails on the others, or gives wrong logits without a word."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensorsmith.models import experts
from tensorsmith.quantization.encoding import ENCODINGS

# compressed-tensors quantises only plain Linear layers, each with a weight of its own.
UNFIT_TYPES = {
    **dict.fromkeys(("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"), "Conv1D layers"),
    **dict.fromkeys(("zamba", "zamba2"), "layers that share their weights"),
    "ibert": "QuantLinear layers",
    "hy_v4": "layers that run in float32",
    "ergo": "linear layers that are stored as bare matrices",
}
# As these are built, they look up each layer's `weight`, which a packed layer lacks.
_TYPES_THAT_NEED_WEIGHT = (
    "t5", "mt5", "umt5", "longt5", "switch_transformers", "udop", "pix2struct", "kosmos-2", "falcon", "gpt_bigcode",
    "mamba", "mamba2", "falcon_mamba", "recurrent_gemma", "modernbert", "modernbert-decoder", "modernvbert", "nanochat",
    "neomme", "pi05", "blt", "xlstm", "rwkv",
)  # fmt: skip
# These have a weight that is cut into several as it is loaded, and so are its parts, even its shape or global scale.
_TYPES_THAT_CUT_WEIGHTS = ("gte", "nomic_bert", "jina_embeddings_v3", "hrm_text")
_SCHEMES_BY_TYPE = {
    **dict.fromkeys(_TYPES_THAT_NEED_WEIGHT, ("fp8", "fp8_block", "w8a8")),
    **dict.fromkeys(_TYPES_THAT_CUT_WEIGHTS, ("fp8", "w8a8", "mxfp4")),
    "olmo_hybrid": ("fp8", "fp8_block"),
    "lara_mini": ("fp8",),
}


class Limit(NamedTuple):
    subject: str
    schemes: tuple[str, ...]  # the only ones that load


def limits(model_type: str, quantized: Iterable[str], kept: Iterable[str]) -> Iterator[Limit]:
    if schemes := _SCHEMES_BY_TYPE.get(model_type):
        yield Limit(model_type, schemes)
    if not model_type or experts.must_be_split(model_type):
        return
    # It decodes split experts in order to fuse them, and there knows no blocks, plain int8 or global scale.
    if expert := next(filter(experts.is_split, quantized), None):
        yield Limit(f"quantised experts, such as {expert!r},", ("fp8", "w8a16", "w4a16", "mxfp4"))
    if expert := next(filter(experts.is_split, kept), None):
        yield Limit(f"kept experts, such as {expert!r},", ("fp8", "fp8_block"))


def needs_bfloat16(scheme: str) -> bool:
    """4-bit floats are decoded to that, whatever the dtype of the other layers."""
    return ENCODINGS[scheme].code.endswith("fp4")
