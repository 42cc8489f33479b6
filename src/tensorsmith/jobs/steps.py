"""The order of the transforms, for every command.

A step is a function from a Model to a Model. Its keywords are the names of options, and receive their frozen values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorsmith.dtype import DType
from tensorsmith.jobs.spec import JobSpec
from tensorsmith.models.model import Model
from tensorsmith.transforms import (
    blocks,
    checks,
    decode,
    lora,
    metadata,
    nesting,
    parts,
    permute,
    quantize,
    rename,
    select,
    targets,
)

Step: TypeAlias = Callable[..., Model]


def _decoded_for_merging(model: Model, *, dtype: DType | None) -> Model:
    return decode.with_plain_weights(model, in_stated_dtype=not dtype)


# For each source by itself.
SOURCE_STEPS: Sequence[Step] = (
    targets.for_transformers,
    decode.densified,
    decode.dequantized,
    lora.with_adapters,
    nesting.subtree,
    nesting.with_tree,
    select.filtered,
    rename.renamed,
)
# In their place for the sources of a merge, whose quantised weights are decoded without being asked.
MERGE_SOURCE_STEPS: Sequence[Step] = tuple(
    _decoded_for_merging if step is decode.dequantized else step for step in SOURCE_STEPS
)
# For the union of the sources.
MODEL_STEPS: Sequence[Step] = (permute.permuted, targets.for_llama_cpp)
# Only if there is an output.
OUTPUT_STEPS: Sequence[Step] = (
    checks.writable,
    metadata.without_metadata,
    metadata.deduped,
    metadata.with_metadata,
    blocks.in_blocks,
    nesting.cast,
    parts.whole_weights,
    quantize.quantized,
    metadata.fitted_metadata,
    targets.with_output_config,
    nesting.placed,
    nesting.simplified,
)
# In their place, if the model goes into memory.
LOADING_STEPS: Sequence[Step] = (checks.writable, nesting.cast, nesting.placed)


def apply(steps: Sequence[Step], model: Model, spec: JobSpec) -> Model:
    for step in steps:
        code = step.__code__
        keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
        model = step(model, **{name: spec.option(name) for name in keywords})
    return model
