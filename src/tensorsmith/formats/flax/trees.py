"""A JAX tree as a checkpoint: its arrays under dotted names, and its plain values as metadata."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, Shape
from tensorsmith.core.checkpoint import Checkpoint, TensorName
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType, opaque
from tensorsmith.errors import some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.unlisted import binary_values
from tensorsmith.sources.source import Absent
from tensorsmith.storage.base import Storage

Keys: TypeAlias = tuple[str, ...]

_LONGEST_SPELLED_OUT_LIST = 64  # a longer list of plain values is one JSON value
_PLAIN = (str, int, float, type(None))
# What stands for an array that is stored outside the tree's file, by Orbax and by `save_checkpoint_multiprocess`.
PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://", "//GDAPlaceholder:")


def dtype_named(name: str) -> DType:
    """JAX gives a 4-bit or a 6-bit float a whole byte, so those are not our packed types of the same names."""
    dtype = DTYPES.get(name)
    return dtype if dtype and dtype.block_size == 1 else opaque(name)


def unreadable(dtype: DType, shape: Shape) -> Tensor:
    problem = f"tensorsmith doesn't read JAX's {dtype}. Cast the array before you save it"
    return Tensor(Absent(dtype, problem), Layout.row_major(shape))


def absent(problem: str) -> Tensor:
    return Tensor(Absent(opaque("unknown"), problem), Layout.row_major(()))


def mapped(node: Any, change: Callable[[Keys, Any], Any], keys: Keys = ()) -> Any:
    """A tree of the same shape, with each leaf changed."""
    if isinstance(node, dict):
        return {key: mapped(child, change, (*keys, str(key))) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(mapped(child, change, (*keys, str(number))) for number, child in enumerate(node))
    return change(keys, node)


def _is_one_value(items: Sequence[Any]) -> bool:
    return len(items) > _LONGEST_SPELLED_OUT_LIST and all(isinstance(item, _PLAIN) for item in items)


def _leaves(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _leaves(child, (*keys, str(key)))
    elif isinstance(node, list | tuple) and not _is_one_value(node):
        for number, child in enumerate(node):
            yield from _leaves(child, (*keys, str(number)))
    else:
        yield keys, node


def _name(keys: Keys) -> str:
    return ".".join(keys) if keys else "tensor"


def is_placeholder(leaf: object) -> bool:
    return isinstance(leaf, str) and leaf.startswith(PLACEHOLDERS)


def _restored(keys: Keys, leaf: Any) -> Any:
    if isinstance(leaf, Tensor) or is_placeholder(leaf):
        return TensorName(_name(keys))
    return leaf.read(0, leaf.size) if isinstance(leaf, Storage) else leaf


def checkpoint(
    source: Input, tree: Any, format: str, notes: Sequence[str], beside: Mapping[str, Any] | None = None
) -> Checkpoint:
    """`beside` has more plain values, which are no part of the tree that the library restores."""
    tensors, binary, clashing = [], {}, []
    metadata: dict[str, str] = {}
    entries, names = limits.Budget(limits.ENTRIES, source.path), limits.Budget(limits.HEADER_BYTES, source.path)
    for keys, leaf in chain(_leaves(tree), _leaves(beside or {})):
        name = _name(keys)
        entries.spend()
        names.spend(len(name))
        if isinstance(leaf, Tensor):
            tensors.append((name, leaf))
        elif is_placeholder(leaf):
            tensors.append((name, absent(f"it is stored outside this file, which has only {leaf!r} for it")))
        elif isinstance(leaf, Storage):
            binary[name] = leaf
        else:
            # transformers would take a `format` of the user's own for the name of a framework.
            name = "format.original" if name == "format" else name
            text = json.dumps(leaf, ensure_ascii=False) if isinstance(leaf, list | tuple) else str(leaf)
            if metadata.setdefault(name, text) != text:
                clashing.append(name)
    notes = [*notes, *binary_values(binary)]
    if clashing:
        notes.append(f"second values of the metadata {some_of(clashing)}")
    return source.checkpoint(
        tensors,
        metadata,
        format,
        framework="flax",
        metadata_in_tree=True,
        nested=partial(mapped, tree, _restored),
        notes=tuple(notes),
    )
