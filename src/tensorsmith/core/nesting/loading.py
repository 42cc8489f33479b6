"""Reading all of a checkpoint into new memory, and giving its tree with a framework's own objects in it."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any

from tensorsmith.base.layout import Layout
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.nesting.storages import storages_of
from tensorsmith.core.nesting.tree import PLAIN, Copier, Leaf, TorchValue
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.engines.cpu import CPU
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.exchange.export import to_numpy
from tensorsmith.sources.memory import Buffer, Memory
from tensorsmith.sources.view import View
from tensorsmith.streaming.checksums import checking_sums, users_of
from tensorsmith.streaming.chunking import Singly
from tensorsmith.streaming.executor import Executor


def _torch_dtype(torch: Any, dtype: DType) -> Any:
    return getattr(torch, dtype.name.replace("float4_e2m1fn", "float4_e2m1fn_x2"), None)


def _can_hold(torch: Any, tensor: Tensor) -> bool:
    """Without torch, it is NumPy that must."""
    if torch is None:
        return tensor.dtype.kind != "quantized" and tensor.dtype.name != "complex32"
    row = tensor.shape[-1] if tensor.shape else 1
    return _torch_dtype(torch, tensor.dtype) is not None and row % tensor.dtype.block_size == 0


def _require_dtypes(checkpoint: Checkpoint, torch: Any) -> None:
    if lacking := [name for name, tensor in checkpoint.items() if not _can_hold(torch, tensor)]:
        dtype = checkpoint[lacking[0]].dtype
        remedies = {"float": "cast them with dtype=, or ", "quantized": "decode them with dequantize=True, or "}
        raise ArgumentError(
            f"{checkpoint.where}{'torch' if torch else 'NumPy'} can't hold {some_of(lacking)} as {dtype}. "
            f"To go on, {remedies.get(dtype.kind, '')}leave them out with exclude=."
        )


def _read(contents: list[Tensor], executor: Executor) -> list[memoryview]:
    """In one run, so that a stream is read in order, and straight into the result."""
    blocks = [CPU.allocate(tensor.nbytes, zeroed=False) for tensor in contents]

    def fill(number: int, start: int, stop: int) -> None:
        tensor, nbytes = contents[number], contents[number].dtype.nbytes
        tensor.source.read_range(tensor.layout, start, stop, blocks[number][nbytes(start) : nbytes(stop)])

    with checking_sums(users_of((str(tensor.name), tensor) for tensor in contents), executor.threads):
        executor.run(Singly(contents), fill)
    return blocks


class Loader(Copier):
    """Makes torch's objects if it is given that module, and otherwise NumPy's. Its tree has been `placed`."""

    def __init__(self, checkpoint: Checkpoint, torch: Any, executor: Executor) -> None:
        super().__init__()
        _require_dtypes(checkpoint, torch)
        self._torch = torch
        self._contents, self._views = storages_of(checkpoint)
        self._blocks = _read(self._contents, executor)
        self._torch_storages: dict[int, Any] = {}  # by number
        self._objects: dict[Hashable, Any] = {}
        self.stripped: list[str] = []  # the arrays that had more than plain values as attributes

    def made(self, value: Any, place: Any) -> Any:
        if isinstance(value, Leaf):
            key = value.identity or id(value), self._views[value.names[0]]
            if key not in self._objects:
                is_array = self._torch is None or value.kind == "array"
                self._objects[key] = self._array(value) if is_array else self._tensor(value)
            return self._objects[key]
        if isinstance(value, TorchValue):
            return self._torch_value(value) if self._torch else _without_torch(value)
        return super().made(value, place)

    def _array(self, leaf: Leaf) -> Any:
        number, layout = self._views[leaf.names[0]]
        block, dtype = self._blocks[number], self._contents[number].dtype
        if any(type(value) not in PLAIN for value in (leaf.attributes or {}).values()):
            self.stripped.append(leaf.names[0])
        if dtype.block_size == 1:
            return CPU.array(block, dtype, layout)
        return to_numpy(View(Memory(Buffer(CPU, block, len(block)), dtype), layout), copy=True)

    def _tensor(self, leaf: Leaf) -> Any:
        torch = self._torch
        number, layout = self._views[leaf.names[0]]
        dtype = self._contents[number].dtype
        if dtype.block_size > 1:  # torch counts float4 in pairs
            layout = Layout.row_major((*layout.shape[:-1], layout.shape[-1] // dtype.block_size))
        tensor = torch.empty(0, dtype=_torch_dtype(torch, dtype), device="cpu")
        tensor.set_(self._torch_storage(number), layout.offset, layout.shape, layout.strides)
        requires_grad = leaf.requires_grad and dtype.kind in ("float", "complex")
        if leaf.kind == "parameter":
            tensor = torch.nn.Parameter(tensor, requires_grad)
        elif requires_grad:
            tensor.requires_grad_()
        if leaf.attributes:
            self.later(partial(self.fill, vars(tensor), leaf.attributes, None))
        return tensor

    def _torch_storage(self, number: int) -> Any:
        if number not in self._torch_storages:
            torch, block = self._torch, self._blocks[number]
            data = torch.frombuffer(block, dtype=torch.uint8) if block else torch.empty(0, device="cpu")
            self._torch_storages[number] = data.untyped_storage()
        return self._torch_storages[number]

    def _torch_value(self, value: TorchValue) -> Any:
        """It is plain if this torch lacks the dtype, or the device's backend."""
        if value.name == "Size":
            return self._torch.Size(value.arguments)
        if value.arguments is None:
            dtype = vars(self._torch).get(value.name)
            return dtype if isinstance(dtype, self._torch.dtype) else _without_torch(value)
        try:
            return self._torch.device(*value.arguments)
        except (RuntimeError, ValueError):
            return _without_torch(value)


def _without_torch(value: TorchValue) -> Any:
    """A size is a tuple, and the others are what they print as."""
    if value.arguments is None:
        return f"torch.{value.name}"
    return value.arguments if value.name == "Size" else ":".join(map(str, value.arguments))
