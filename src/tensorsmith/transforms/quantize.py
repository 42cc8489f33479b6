"""--quantize for safetensors. GGUF's blocks are dtypes, and so belong to cast.py."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith.dtype import DType
from tensorsmith.errors import ArgumentError, suggestion
from tensorsmith.models.model import Model
from tensorsmith.transforms.cast import GGUF_SCHEMES


def refuse_scheme(scheme: str, format: str) -> None:
    from tensorsmith.quantization.encoding import ENCODINGS

    by_format = {"safetensors": tuple(ENCODINGS), "gguf": GGUF_SCHEMES}
    if scheme in by_format.get(format, ()):
        return
    if scheme in GGUF_SCHEMES:
        raise ArgumentError(f"--quantize {scheme} is for GGUF output, and {format} has no such type")
    if format not in by_format:
        raise ArgumentError(f"--quantize is for safetensors or GGUF output, and {format} has no quantised types")
    *others, last = by_format[format]
    raise ArgumentError(
        f"in {format}, tensorsmith quantises to {', '.join(others)} and {last} only, not to {scheme!r}."
        f"{suggestion(scheme, by_format[format])}"
    )


def quantized(
    model: Model, *, quantize: str | None, keep_dtype: Sequence[str], dtype: DType | None, format: str
) -> Model:
    if quantize is None or format != "safetensors":
        return model
    from tensorsmith.transforms.compress import compressed

    return compressed(model, quantize, keep_dtype, dtype)
