"""Working out which block of a weight each scale covers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

from tensorsmith.base.layout import Shape, as_shape
from tensorsmith.errors import ArgumentError
from tensorsmith.quantization.base import Context


def weight_settings(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Of each group in a config of compressed-tensors."""
    return [group["weights"] for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _configured(settings: Mapping[str, Any]) -> Iterator[Shape]:
    if size := settings.get("weight_block_size"):
        yield as_shape(size)
    for weights in (settings, *weight_settings(settings)):
        if size := weights.get("block_structure"):
            yield as_shape(map(int, size.split("x")) if isinstance(size, str) else size)
        elif (group := weights.get("group_size") or weights.get("q_group_size") or 0) > 0:
            yield as_shape((1, group))


def configured_blocks(context: Context) -> tuple[Shape, ...]:
    """Nothing, for settings in a form that we don't know."""
    try:
        return tuple(_configured(context.settings))
    except (ValueError, TypeError, AttributeError):
        return ()


def _has_even_blocks(length: int, count: int) -> bool:
    """Whether `count` blocks fill the axis exactly, with a size that is a power of two."""
    return count > 0 and length % count == 0 and (length // count).bit_count() == 1


@lru_cache(maxsize=256)  # a model has few shapes
def blocks_of(shape: Shape, grid: Shape, configured: tuple[Shape, ...]) -> Shape:
    """For scales of the shape `grid`. With ragged edges the shapes alone can't tell, so the config must."""
    if all(count == 1 for count in grid):
        return shape
    # Some writers keep an axis of length 1 for the values inside a block: kohya the last, and ModelOpt every second.
    if len(grid) == 2 * len(shape) and set(grid[1::2]) == {1} and len(shape) > 1:
        grid = grid[::2]
    elif len(grid) == len(shape) + 1 and grid[-1] == 1:
        grid = grid[:-1]
    padded = (*grid, *[1] * (len(shape) - len(grid)))  # a scale for each row, or for each expert
    if len(padded) == len(shape):
        axes = list(zip(shape, padded, strict=True))
        for size in configured:
            blocks = (*[1] * len(shape), *size)[-len(shape) :]
            if 0 not in blocks and tuple(-(-length // n) for length, n in zip(shape, blocks, strict=True)) == padded:
                return blocks
        blocked = [(length, count) for length, count in axes if count not in (1, length)]
        if not blocked or (not configured and all(_has_even_blocks(*axis) for axis in blocked)):
            return tuple(length // max(count, 1) for length, count in axes)
    source = "any sure block size without config.json"
    if configured:
        source = f"the block size {list(configured[0])} of config.json"
    raise ArgumentError(f"its shape {list(shape)} and its scales' {list(grid)} don't fit {source}")
