"""Writes a nested object as the zip that `torch.save` makes.

Python's own pickler writes the containers and values, in protocol 2 as for torch, so `weights_only` accepts what it
would accept from torch. NumPy's arrays lie inside the pickle, which is therefore planned as pieces: bytes and tensors.
"""

from __future__ import annotations

import pickle
import reprlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from zlib_ng import zlib_ng

from tensorsmith.base.layout import Layout
from tensorsmith.base.units import MIB
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.nesting.inert import Inert
from tensorsmith.core.nesting.storages import Storages, storages_of
from tensorsmith.core.nesting.tree import PLAIN, Leaf, TorchValue
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import FilePlan, metadata_left_out, require_dtypes
from tensorsmith.formats.pytorch import write
from tensorsmith.sources.view import tie_key
from tensorsmith.storage.zip_layout import ZipLayout

Piece: TypeAlias = bytearray | Tensor

# Of arrays in all. Protocol 2 has bytes only as text, which can't be streamed, and `weights_only` knows no other form.
_BYTES_AS_TEXT = 4 * MIB


class _Code(bytes):
    """Instructions, which are written as they are."""


class _Pickler(pickle._Pickler):
    """The one in Python, since that in C can name only what it can import."""

    memo: dict[int, Any]

    def __init__(self, checkpoint: Checkpoint, storages: Storages) -> None:
        self.pieces: list[Piece] = [bytearray()]
        self.keys: dict[int, str] = {}  # by number, of the storages that the pickle refers to
        self._checkpoint, self._storages = checkpoint, storages
        self._leaves: dict[Hashable, Leaf] = {}  # the first for each Python object
        self._text_left = _BYTES_AS_TEXT
        super().__init__(self, protocol=2)

    def write(self, data: bytes) -> None:
        last = self.pieces[-1]
        assert isinstance(last, bytearray)
        last += data

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        base: Any = super()
        if isinstance(value, Leaf):
            value = self._leaves.setdefault((value.identity or id(value), tie_key(self._tensor(value))), value)
        if isinstance(value, _Code):
            self.write(value)
        elif isinstance(value, Tensor):
            self.write(pickle.BINBYTES8 + value.nbytes.to_bytes(8, "little"))
            self.pieces += [value, bytearray()]
        elif id(value) in self.memo or not isinstance(value, Leaf | TorchValue | Inert | set | frozenset):
            base.save(value)
        elif isinstance(value, TorchValue) and value.arguments is None:
            self.write(write.global_code("torch", value.name))
        else:
            function, arguments, state = self._reduced(value)
            self.save(function)
            self.save(arguments)
            self.write(pickle.REDUCE)
            if id(value) in self.memo:  # its arguments led back to it
                self.write(pickle.POP)
                base.save(value)
                return
            base.memoize(value)
            if state:
                self.save(state)
                self.write(pickle.BUILD)

    def _reduced(self, value: Any) -> tuple[Any, Any, Any]:
        """A function, its arguments and a state, as from `__reduce__`."""
        if isinstance(value, Leaf):
            return self._array(self._tensor(value)) if value.kind == "array" else (*self._torch_tensor(value), None)
        if isinstance(value, TorchValue):
            arguments = (value.arguments,) if value.name == "Size" else value.arguments
            return _global(f"torch.{value.name}"), arguments or (), None
        if isinstance(value, Inert):  # a namespace
            return _global(value._class_name), (), vars(value)
        return type(value), (sorted(value, key=_sort_key),), None

    def _tensor(self, leaf: Leaf) -> Tensor:
        return self._checkpoint[leaf.names[0]]

    def _torch_tensor(self, leaf: Leaf) -> tuple[_Code, Any]:
        (name,) = leaf.names
        number, layout = self._storages.views[name]
        content, key = self._storages.contents[number], self.keys.setdefault(number, str(len(self.keys)))
        if content.dtype.block_size > 1:
            layout = Layout.row_major(write.torch_shape(self._checkpoint, name))
        requires_grad = leaf.requires_grad and content.dtype.kind in ("float", "complex")
        function, arguments = write.tensor_call(content, key, layout, requires_grad and leaf.kind != "parameter")
        if leaf.kind == "parameter":
            parts = _Code(function + arguments + pickle.REDUCE), requires_grad, _Code(write.NO_HOOKS)
            if leaf.attributes:
                return _global("torch._utils._rebuild_parameter_with_state"), (*parts, leaf.attributes)
            return _global("torch._utils._rebuild_parameter"), parts
        if leaf.attributes:
            call = _Code(function), _global("torch.Tensor"), _Code(arguments), leaf.attributes
            return _global("torch._tensor._rebuild_from_type_v2"), call
        return _Code(function), _Code(arguments)

    def _array(self, tensor: Tensor) -> tuple[Any, Any, Any]:
        import numpy

        if tensor.dtype.block_size > 1:
            raise ArgumentError(f"{tensor.name!r} is a NumPy array, which can't be saved as {tensor.dtype}")
        data: bytes | Tensor = tensor
        if tensor.nbytes <= self._text_left:
            self._text_left -= tensor.nbytes
            data = tensor.tobytes()
        call: Any = numpy.empty(0).__reduce__()
        return call[0], call[1], (1, tensor.shape, tensor.dtype.numpy(), False, data)


def _global(name: str) -> _Code:
    module, _, member = name.rpartition(".")
    return _Code(write.global_code(module, member))


def _sort_key(member: Any) -> str:
    """A set's own order differs between runs. The full text of a container with shared parts may have no end."""
    return repr(member) if type(member) in PLAIN else reprlib.repr(member)


def _size(piece: Piece) -> int:
    return piece.nbytes if isinstance(piece, Tensor) else len(piece)


def plan(checkpoint: Checkpoint) -> FilePlan:
    """Its nested object has been placed and simplified."""
    assert checkpoint.origin.nested is not None
    require_dtypes(checkpoint, "PyTorch", write.DTYPES)
    storages = storages_of(checkpoint)
    pickler = _Pickler(checkpoint, storages)
    try:
        pickler.dump(checkpoint.origin.nested())
    except RecursionError:
        raise ArgumentError(f"{checkpoint.where}the object is nested too deeply for Python to pickle it") from None

    members: dict[str, list[Piece]] = {"data.pkl": pickler.pieces}
    members |= {name: [bytearray(data)] for name, data in write.SETTINGS.items()}
    members |= {f"data/{key}": [storages.contents[number]] for number, key in sorted(pickler.keys.items())}
    layout = ZipLayout((f"{write.FOLDER}/{name}", sum(map(_size, pieces))) for name, pieces in members.items())
    literals, payloads = [], []
    for offset, pieces in zip(layout.offsets, members.values(), strict=True):
        for piece in pieces:
            if isinstance(piece, Tensor):
                payloads.append((offset, piece))
            else:
                literals.append((offset, bytes(piece)))
            offset += _size(piece)

    def seal(crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        of_payloads = iter(crcs)
        return layout.headers([_crc(pieces, of_payloads) for pieces in members.values()])

    return FilePlan(layout.size, literals, payloads, metadata_left_out(checkpoint, "a PyTorch state dict"), seal)


def _crc(pieces: list[Piece], of_payloads: Iterator[int]) -> int:
    crc = 0
    for piece in pieces:
        own = next(of_payloads) if isinstance(piece, Tensor) else zlib_ng.crc32(piece)
        crc = zlib_ng.crc32_combine(crc, own, _size(piece))
    return crc
