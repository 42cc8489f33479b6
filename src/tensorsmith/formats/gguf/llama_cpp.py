"""The dtypes that llama.cpp needs a model's tensors in. With others it aborts, or computes wrong values.

The facts are those of its converter and of llama-quantize.
"""

from __future__ import annotations

import re
from collections import Counter

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.formats.gguf.keys import ARCHITECTURE, NO_ARCHITECTURE, TYPE

FLOAT_DTYPES = ("float32", "float16", "bfloat16")
_FILE_TYPES = {"float32": 0, "float16": 1, "q4_0": 2, "q8_0": 7, "bfloat16": 32}

_OWN_NAME = re.compile(r"(\w+\.)?blk\.\d+\.|token_embd\.weight|direction\.\d+$")
_WEIGHT_ENDINGS = (".weight", ".lora_a", ".lora_b")
# Matrices that are applied element by element, and the routers, whose rounding would choose other experts.
_FLOAT32_MATRICES = re.compile(
    r"norm|ffn_gate_inp|position_embd|pos_embd|token_types|rel_pos|ssm_conv1d|shortconv\.conv\.|altup_\w+_coef"
    r"|time_mix_(first|lerp|w[12]|decay_w[12])"
)
# Convolutions and projectors, whose dtype depends on the operation, and what llama-quantize passes over.
_UNCHANGED_MATRICES = re.compile(
    r"(?<!short)conv|patch_embd|patch_merger|^mm\.|sam\.(neck|net_)|altup|laurel|per_layer_model_proj|attn_rel_b"
    r"|time_mix_[agv][12]"
)
# The only tensors with more than two axes that are stacks of matrices, and not kernels.
_STACKS = re.compile(r"exps\.|attn_[kv]_b\.")


def is_model(checkpoint: Checkpoint) -> bool:
    """Told by llama.cpp's keys and names, since a list of architectures would miss each new one."""
    architecture = checkpoint.metadata.get(ARCHITECTURE, NO_ARCHITECTURE)
    if architecture == NO_ARCHITECTURE:
        return checkpoint.metadata.get(TYPE) == "imatrix"
    return f"{architecture}.block_count" in checkpoint.metadata or has_own_names(checkpoint)


def has_own_names(checkpoint: Checkpoint) -> bool:
    return any(map(_OWN_NAME.match, checkpoint))


def required_dtype(name: str, tensor: Tensor) -> DType | None:
    """None for an ordinary matrix, which may be cast or quantised."""
    is_vector = sum(length > 1 for length in tensor.shape) <= 1
    if not name.endswith(_WEIGHT_ENDINGS) or _FLOAT32_MATRICES.search(name):
        return DTYPES["float32"]
    if tensor.ndim > 1 and _UNCHANGED_MATRICES.search(name):
        return tensor.dtype
    if is_vector:
        return DTYPES["float32"]
    return tensor.dtype if tensor.ndim > 2 and not _STACKS.search(name) else None


def layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    layer = re.match(r"blk\.(\d+)", name)
    return int(layer[1]) if layer else -1


def file_order(name: str) -> tuple[int, str]:
    """llama-quantize's: by layer, and then by name."""
    return layer_of(name), name


def commonest_dtype(checkpoint: Checkpoint) -> str:
    """That of most weights."""
    sizes: Counter[str] = Counter()
    for name, tensor in checkpoint.items():
        if required_dtype(name, tensor) is None:
            sizes[tensor.dtype.name] += tensor.size
    return max(sizes, key=sizes.__getitem__, default="float32")


def file_type(checkpoint: Checkpoint) -> int | None:
    """The number for the dtype of most weights. None for blocks that several mixes have."""
    return _FILE_TYPES.get(commonest_dtype(checkpoint))
