"""GGUF's block types: --quantize with one of them or with a mix, --tensor-type and --imatrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError
from tensorsmith.models.model import Model
from tensorsmith.sources.cast import Overflow
from tensorsmith.storage.places import Place
from tensorsmith.transforms.cast import with_quantized_noted
from tensorsmith.transforms.patterns import matcher
from tensorsmith.transforms.targets import LLAMA_CPP

if TYPE_CHECKING:
    from tensorsmith.transforms.blocks.mixes import Mix


def implied_target(quantize: str | None) -> str | None:
    if quantize is None:
        return None
    from tensorsmith.transforms.blocks.mixes import MIXES, UNIFORM

    return LLAMA_CPP if quantize in MIXES and quantize not in UNIFORM else None


def refuse_unfit(
    format: str, quantize: str | None, tensor_type: Sequence[tuple[str, str]], imatrix: Place | None
) -> None:
    if tensor_type and format != "gguf":
        raise ArgumentError(f"--tensor-type is for GGUF output. For {format}, use --dtype and --keep-dtype.")
    if imatrix is None:
        return
    if format != "gguf":
        raise ArgumentError(f"--imatrix is for GGUF's block types, and {format} has none")
    if quantize is None and not any(DTYPES[name].kind == "quantized" for _, name in tensor_type):
        raise ArgumentError("--imatrix guides quantising, and none was asked for. Add a mix, as in --quantize q4_k_m.")


def in_blocks(
    model: Model,
    *,
    quantize: str | None,
    tensor_type: Sequence[tuple[str, str]],
    imatrix: Place | None,
    target: str | None,
    dtype: DType | None,
    keep_dtype: Sequence[str],
    overflow: Overflow,
    drop_metadata: Sequence[str],
    format: str,
) -> Model:
    if format != "gguf" or not (quantize or tensor_type):
        return model
    from tensorsmith.transforms.blocks.choice import Choice
    from tensorsmith.transforms.blocks.encoding import encoded

    mix = _mix_for(model, quantize) if quantize and target == LLAMA_CPP else None
    is_kept = matcher(*keep_dtype)
    choice = Choice(model, is_kept, dtype)
    choice.add_overrides(tensor_type, is_in_mix=mix is not None)
    if mix is not None:
        choice.add_mix(mix, has_imatrix=imatrix is not None)
    elif quantize is not None:
        choice.add_uniform(DTYPES[quantize])
    return with_quantized_noted(encoded(model, choice, mix, imatrix, overflow, drop_metadata), is_kept)


def _mix_for(model: Model, name: str) -> Mix | None:
    """None for an adapter, which takes one block type throughout."""
    from tensorsmith.formats.gguf.keys import TYPE
    from tensorsmith.transforms.blocks.mixes import MIXES, UNIFORM

    if model.metadata.get(TYPE) != "adapter":
        return MIXES[name]
    if name in UNIFORM:
        return None
    raise ArgumentError(
        f"{model.where}{name} is a mix for a whole model, and this is an adapter. For a smaller one, use "
        f"--target llama.cpp --quantize q8_0. To merge it, give its base as the source, and the adapter as --lora."
    )
