"""--quantize for safetensors. GGUF's are in blocks/."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.dtype import DType
from tensorsmith.errors import ArgumentError, suggestion
from tensorsmith.models.model import Model

_FLOATS = ("f32", "fp32", "float32", "f16", "fp16", "float16", "bf16", "bfloat16")


def refuse_scheme(scheme: str, format: str) -> None:
    from tensorsmith.quantization.encoding import ENCODINGS
    from tensorsmith.transforms.blocks import mixes

    if scheme in _FLOATS:
        for_gguf = " For a model that llama.cpp runs, add --target llama.cpp." if format == "gguf" else ""
        raise ArgumentError(f"{scheme} is a dtype, and nothing to quantise to. Use --dtype {scheme}.{for_gguf}")
    if format == "gguf":
        mixes.refuse_unknown(scheme)
    elif mixes.is_for_gguf(scheme):
        raise ArgumentError(
            f"--quantize {scheme} is for GGUF output, and {format} has no such type. "
            f"Give the destination the extension .gguf."
        )
    elif format != "safetensors":
        raise ArgumentError(f"--quantize is for safetensors or GGUF output, and {format} has no quantised types")
    elif scheme not in ENCODINGS:
        *others, last = ENCODINGS
        raise ArgumentError(
            f"in {format}, tensorsmith quantises to {', '.join(others)} and {last} only, not to {scheme!r}."
            f"{suggestion(scheme, ENCODINGS)}"
        )


def quantized(
    model: Model, *, quantize: str | None, keep_dtype: Sequence[str], dtype: DType | None, format: str
) -> Model:
    if quantize is None or format != "safetensors":
        return model
    from tensorsmith.transforms.compress import compressed

    return compressed(model, quantize, keep_dtype, dtype)
