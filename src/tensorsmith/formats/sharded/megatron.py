"""What Megatron-Core adds to torch.distributed.checkpoint. NeMo saves through it.

`metadata.json` names the backend. State that all ranks share, such as `args`, is a dict in `common.pt` or, in later
releases, the only member of a list under the key `common_state/shard_0_1`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from operator import mul
from typing import Any

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.formats.base import Input
from tensorsmith.formats.pytorch.graph import fields
from tensorsmith.formats.sharded.cover import assembled, broken
from tensorsmith.formats.sharded.dcp_index import shape_of
from tensorsmith.formats.sharded.files import attributes, unsupported
from tensorsmith.sources.mosaic import Piece

CONFIG, COMMON_FILE, COMMON_KEY = "metadata.json", "common.pt", "common_state/shard_0_1"
_REAL_SHAPE = "nd_reformulated_orig_global_shape"


def has_common_file(folder: Input) -> bool:
    return COMMON_FILE in folder.names and CONFIG in folder.names and b'"sharded_backend"' in folder.child(CONFIG).head


def refuse_other_backends(folder: Input) -> None:
    """For a folder that has the common file, and no index of torch's."""
    backend = folder.child(CONFIG).json()["sharded_backend"]
    if backend != "torch_dist":
        raise unsupported(
            folder,
            f"this is a Megatron-Core checkpoint of the {backend!r:.40} backend, which tensorsmith doesn't read. "
            f"Load it with the release of Megatron or NeMo that wrote it, and save it in the format torch_dist.",
        )


def common_entries(name: str, value: Any) -> dict[str, Any]:
    """The entries of the shared state, if the value is that."""
    if name == COMMON_KEY and isinstance(value, list) and len(value) == 1:
        value = value[0]
    entries = fields(value) or {}
    return entries if all(isinstance(key, str) for key in entries) else {}


def real_shapes(index: dict[str, Any]) -> dict[str, Shape]:
    """Of the tensors that the distributed optimizer saved in flattened ranges."""
    described = attributes(index.get("mcore_data") or {})
    return {name: shape_of(each[_REAL_SHAPE]) for name, each in described.items() if _REAL_SHAPE in each}


def unflattened(dtype: DType, shape: Shape, stored: Shape, pieces: Sequence[Piece], why_short: str) -> Tensor:
    """A tensor that is cut into an X by Y grid of blocks with n elements each is stored with the shape (X, Y, n)."""
    grid = stored[:-1]
    block = tuple(length // max(count, 1) for length, count in zip(shape, grid, strict=False))
    is_grid = len(grid) == len(shape) and tuple(map(mul, grid, block)) == shape and stored[-1:] == (prod(block),)
    if not is_grid or any(piece.tensor.shape[:-1] != (1,) * len(grid) for piece in pieces):
        return broken(dtype, shape, f"its flattened ranges of {stored} don't make blocks of its shape {shape}")
    ranges = defaultdict[Shape, list[Piece]](list)
    for corner, tensor in pieces:
        ranges[corner[:-1]].append(Piece(corner[-1:], tensor[(0,) * len(grid)]))
    blocks = []
    for cell, own in ranges.items():
        flat = assembled(dtype, stored[-1:], own, why_short)
        if flat.source.problem:
            return broken(dtype, shape, flat.source.problem)
        blocks.append(Piece(tuple(map(mul, cell, block)), flat.reshape(block)))
    return assembled(dtype, shape, blocks, why_short)
