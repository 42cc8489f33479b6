"""ComfyUI-GGUF's convention for diffusion models.

So that any weight can be quantised, it is stored as rows of 256, and a key records its real shape. We take those keys
out on reading and make them anew on writing, so no rename, filter or permutation can leave one stale.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

from tensorsmith.base.layout import Layout, Shape, as_shape
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import some_of
from tensorsmith.formats.gguf.keys import ARCHITECTURE
from tensorsmith.formats.gguf.values import Value
from tensorsmith.sources.source import Broken

LONGEST_NAME = 127
_PREFIX = "comfy.gguf.orig_shape."
_ARCHITECTURES = (
    "sd1", "sdxl", "sd3", "flux", "aura", "hidream", "cosmos", "ltxv", "hyvid", "wan", "lumina2", "qwen_image", "pig",
)  # fmt: skip


def is_model(checkpoint: Checkpoint) -> bool:
    """ComfyUI also takes the files of stable-diffusion.cpp, which name no architecture."""
    architecture = checkpoint.metadata.get(ARCHITECTURE)
    if architecture is None:
        return checkpoint.format == "gguf"
    return architecture in _ARCHITECTURES or bool(checkpoint.origin.stored_shapes)


def _recorded_shape(value: str, tensor: Tensor) -> Shape | None:
    """None unless the value is a shape for this tensor's elements."""
    lengths = value.load() if isinstance(value, Value) and not value.is_abridged else None
    if not isinstance(lengths, list) or not all(type(length) is int and length >= 0 for length in lengths):
        return None
    return as_shape(lengths) if prod(lengths) == tensor.size else None


def with_real_shapes(checkpoint: Checkpoint) -> Checkpoint:
    """For a checkpoint as it was read, whose tensors are row-major."""
    recorded = {key.removeprefix(_PREFIX): each for key, each in checkpoint.metadata.items() if key.startswith(_PREFIX)}
    if not recorded:
        return checkpoint
    tensors = dict(checkpoint.items())
    stored_shapes: dict[Shape, Shape] = {}
    for name in filter(checkpoint.__contains__, recorded):
        tensor = tensors[name]
        shape = _recorded_shape(recorded[name], tensor)
        if shape is None:
            problem = f"{_PREFIX}{name} is {recorded[name]:.80}, which is no shape for its {tensor.size:,} elements"
            tensors[name] = Tensor(Broken(tensor.dtype, problem), tensor.layout)
        else:
            tensors[name] = Tensor(tensor.source, Layout.row_major(shape))
            stored_shapes[shape] = tensor.shape
    metadata = {key: value for key, value in checkpoint.metadata.items() if not key.startswith(_PREFIX)}
    notes = _note_on([_PREFIX + name for name in recorded if name not in tensors])
    result = checkpoint.derive(tensors.items(), metadata, notes=notes)
    result.origin = result.origin._replace(stored_shapes=stored_shapes)
    return result


def _note_on(stale_keys: list[str]) -> list[str]:
    return [f"the metadata {some_of(stale_keys)}, whose shapes fit no tensor"] if stale_keys else []


def stored_shape(checkpoint: Checkpoint, tensor: Tensor) -> Shape:
    """The shape that the tensor is written in."""
    shape = checkpoint.origin.stored_shapes.get(tensor.shape, tensor.shape)
    block_size = tensor.dtype.block_size
    if (shape or (1,))[-1] % block_size and is_model(checkpoint):
        return tensor.size // block_size, block_size
    return shape


def with_shape_keys(checkpoint: Checkpoint, metadata: Mapping[str, Value]) -> tuple[dict[str, Value], list[str]]:
    """The metadata to write, and a note if it had such keys that are stale."""

    def is_stale(key: str) -> bool:
        tensor = checkpoint.get(key.removeprefix(_PREFIX))
        return tensor is None or _recorded_shape(metadata[key], tensor) is None

    stale = [key for key in metadata if key.startswith(_PREFIX) and is_stale(key)]
    result = {key: value for key, value in metadata.items() if key not in stale}
    for name, tensor in checkpoint.items():
        if stored_shape(checkpoint, tensor) != tensor.shape:
            result.setdefault(_PREFIX + name, Value.of("int32", list(tensor.shape)))
    return result, _note_on(stale)
