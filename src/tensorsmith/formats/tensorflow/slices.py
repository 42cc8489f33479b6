"""The checkpoints from before TensorFlow 0.12, which it calls V1, such as TF-Slim's `vgg_16.ckpt`.

A file is a table. Under the empty key is the list of its variables, and each other record is one slice of one, as a
TensorProto. A model that was saved from several devices has a file for each, named PREFIX-N-of-M.
The blocks hold the data, so their CRC-32C is checked only if they are compressed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, Shape
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.formats.base import Input
from tensorsmith.formats.protobuf import Field, Wire
from tensorsmith.formats.protobuf_values import of_unknown_type
from tensorsmith.formats.sharded.cover import assembled
from tensorsmith.formats.tensorflow import messages
from tensorsmith.formats.tensorflow.table import Table
from tensorsmith.sources.mosaic import Piece

_LIST, _SLICE = 1, 2  # the fields of SavedTensorSlices


class _Variable(NamedTuple):
    dtype: DType
    shape: Shape
    pieces: list[Piece]

    def tensor(self) -> Tensor:
        if self.dtype.kind == "opaque":
            return of_unknown_type(self.dtype, Layout.row_major(self.shape))
        return assembled(self.dtype, self.shape, self.pieces, "a slice is missing")


def _declare(variables: dict[str, _Variable], wire: Wire, message: Field) -> None:
    """From a SavedSliceMeta."""
    names, shapes, codes = wire.grouped(message, 1, 2, 3)
    name = wire.text(*names)
    new = _Variable(messages.dtype_of(codes[-1].value), messages.shape_of(wire.content(*shapes), wire.steps), [])
    if variables.setdefault(name, new)[:2] != new[:2]:
        raise ValueError(f"the files disagree about the dtype or the shape of {name!r}")
    limits.ENTRIES.check(len(variables), wire.storage.path)


def _add_slice(variables: dict[str, _Variable], wire: Wire, message: Field) -> None:
    """From a SavedSlice."""
    names, extents, data = wire.grouped(message, 1, 2, 3)
    name = wire.text(*names)
    dtype, shape, pieces = variables[name]
    if dtype.kind != "opaque":
        corner, extent = messages.box_of(messages.extents_of(wire.content(*extents), wire.steps), shape)
        pieces.append(Piece(corner, messages.TensorProto(wire, data[-1], name).values(dtype, extent)))


def read(files: Sequence[Input]) -> Checkpoint:
    variables: dict[str, _Variable] = {}
    for file in files:
        for _, wire, value in Table(file.storage).records(check=False):
            lists, slices = wire.grouped(value, _LIST, _SLICE)
            for message in lists:
                for declaration in wire.grouped(message, 1)[0]:
                    _declare(variables, wire, declaration)
            for message in slices:
                _add_slice(variables, wire, message)
    others = [name for name, variable in variables.items() if messages.has_no_numbers(variable.dtype)]
    tensors = [(name, each.tensor()) for name, each in variables.items() if not messages.has_no_numbers(each.dtype)]
    shards = tuple(file.path for file in files) if len(files) > 1 else ()
    notes = tuple(messages.without_numbers(others, {}))
    return files[0].checkpoint(tensors, {}, messages.FORMAT, shards=shards, notes=notes)
