"""Recognises the records of a pickle that stand for tensors and for plain values."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable
from typing import Any

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, as_integers, as_shape
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTYPES, DType, opaque
from tensorsmith.formats.base import stored_tensor
from tensorsmith.formats.pytorch import arrays, paddle
from tensorsmith.formats.pytorch.containers import load_stream
from tensorsmith.formats.pytorch.records import Annotated, Blob, Global, Record
from tensorsmith.formats.pytorch.storages import CLASS_PREFIXES, StorageView, torch_dtype
from tensorsmith.formats.pytorch.unpickle import SharedBudget
from tensorsmith.sources.deferred import unpaired
from tensorsmith.sources.source import Absent, Broken, Source
from tensorsmith.sources.stored import SignFlipped
from tensorsmith.storage.base import InMemory


class RankPiece(Absent):
    """A DTensor as one rank saved it. Its `state` has that rank's piece, which must not pass for the whole."""

    __slots__ = ("state",)

    def __init__(self, dtype: DType, state: Any) -> None:
        super().__init__(
            dtype,
            "it is a DTensor, of which this file has only one rank's piece. Open the folder that holds "
            "the files of all ranks, named model_world_size_<N>_rank_<R>.pt",
        )
        self.state = state


class Rebuilder:
    def __init__(self, path: str) -> None:
        self.path = path
        self._known: dict[int, tuple[Any, Any]] = {}  # by id(): the value, which that keeps alive, and its meaning
        self._layouts: dict[tuple[Any, ...], tuple[Layout, range]] = {}
        # A pickle can hand one large value to any number of calls, each of which would work through it.
        self.steps = SharedBudget(path)
        self._depth = 0
        self._deepest = limits.NESTING.value

    def meaning(self, value: Any) -> Any:
        """A Tensor, an Annotated, a plain value or container, or the same Record if it is none of those."""
        if type(value) is Record:
            handler = _HANDLERS.get(value.name) or _IN_ANY_MODULE.get(value.name.rpartition(".")[2])
        elif type(value) is StorageView:
            handler = _bare_storage
        elif type(value) is dict and (paddle.NAME_TABLE in value or paddle.SLICE_TABLE in value):
            handler = paddle.state_dict
        else:
            return value
        if handler is None:
            return value
        known = self._known.get(id(value))
        if known is None:
            self.steps.spend(len(value.arguments) if type(value) is Record else 1)
            self._depth += 1
            if self._depth > self._deepest:
                raise limits.NESTING.refusal(self.path)
            known = self._known[id(value)] = value, handler(self, value)
            self._depth -= 1
        return known[1]

    def tensor(self, value: Any) -> Tensor:
        meaning = self.meaning(value)
        tensor = meaning.tensor if isinstance(meaning, Annotated) else meaning
        if not isinstance(tensor, Tensor):
            raise TypeError("something else where a tensor should be")
        return tensor

    def integers(self, value: Any) -> tuple[int, ...]:
        return as_integers(value if type(value) is tuple else self.meaning(value))

    def _layout(self, shape: Any, strides: Any, offset: int) -> tuple[Layout, range]:
        """With its span. Most of a model's tensors have one of a few layouts, which they then share."""
        key = self.integers(shape), None if strides is None else self.integers(strides), offset
        if key not in self._layouts:
            layout = Layout.row_major(as_shape(key[0]), offset)
            if key[1] is not None:
                if len(key[1]) != len(key[0]):
                    raise ValueError("a tensor whose shape and strides differ in length")
                layout = layout._replace(strides=key[1])
            self._layouts[key] = layout, layout.span
        return self._layouts[key]

    def view(self, storage: Any, offset: int, shape: Any, strides: Any, dtype: DType | None = None) -> Tensor:
        """The tensor that views a storage. `dtype` overrides the storage's own."""
        if isinstance(storage, Record) and storage.name == "torch.storage._load_from_bytes":
            storage = _nested_storage(self, storage)
        dtype = dtype or storage.dtype
        if dtype.kind == "opaque":
            absent = Absent(dtype, f"its dtype torch.{dtype} has no defined values")
            return Tensor(absent, self._layout(shape, strides, 0)[0])
        start = storage.offset * storage.dtype.block_bytes // dtype.block_bytes
        length = storage.size * storage.dtype.block_bytes // dtype.block_bytes
        layout, span = self._layout(shape, strides, start + operator.index(offset))
        problem = storage.whole.problem
        if span and not (
            start <= span.start and span.stop <= min(start + length, storage.whole.nbytes // dtype.block_bytes)
        ):
            problem = f"it reaches outside its storage, to element {span.stop - start:,} of {length:,}"
        source: Source = Broken(dtype, problem) if problem else storage.whole.source(dtype)
        return as_tensor(unpaired(source, layout))


def _nested_storage(rebuilder: Rebuilder, record: Record) -> Any:
    """`pickle.dump` of a tensor embeds each storage as a whole legacy file."""
    return load_stream(arrays.stored_bytes(record.arguments[0], rebuilder), rebuilder.steps).pickle.root


def _bare_storage(rebuilder: Rebuilder, storage: StorageView) -> Tensor:
    return rebuilder.view(storage, 0, (storage.size,), None)


def _flagged(tensor: Tensor, flags: Any) -> Tensor:
    if not flags or not (flags.get("conj") or flags.get("neg")) or tensor.source.problem:
        return tensor
    source = SignFlipped(tensor.source, conjugate=bool(flags.get("conj")), negate=bool(flags.get("neg")))
    return Tensor(source, tensor.layout)


def _tensor_v2(rebuilder: Rebuilder, record: Record) -> Tensor:
    """(storage, offset, shape, strides[, requires_grad, hooks[, flags]])"""
    arguments = record.arguments
    return _flagged(rebuilder.view(*arguments[:4]), arguments[6] if len(arguments) > 6 else None)


def _tensor_v3(rebuilder: Rebuilder, record: Record) -> Tensor:
    """(storage of bytes, offset, shape, strides, requires_grad, hooks, dtype[, flags])"""
    storage, offset, shape, strides, _, _, dtype, *flags = record.arguments
    return _flagged(rebuilder.view(storage, offset, shape, strides, torch_dtype(dtype)), flags[0] if flags else None)


def _typed_tensor(rebuilder: Rebuilder, record: Record) -> Tensor:
    """`torch.FloatTensor()` and its kin from before 0.2, whose state is (storage, offset, shape, strides)."""
    if record.state is not None and record.state[0] is not None and record.state[2]:
        return rebuilder.view(*record.state[:4])
    dtype = DTYPES[CLASS_PREFIXES[record.name.rpartition(".")[2].removesuffix("Tensor")]]
    if record.arguments:  # the very first releases pickled a tensor as nested lists
        return Tensor(Absent(dtype, "its values were pickled as lists"), Layout((), ()))
    return stored_tensor(InMemory(rebuilder.path, b""), 0, dtype, (0,))


def _with_state(inner: Any, state: Any) -> Any:
    if not state:
        return inner
    return Annotated(inner.tensor if isinstance(inner, Annotated) else inner, state)


def _parameter(rebuilder: Rebuilder, record: Record) -> Any:
    """(tensor, requires_grad, hooks[, state])"""
    inner = rebuilder.meaning(record.arguments[0])
    return _with_state(inner, record.arguments[3]) if len(record.arguments) > 3 and isinstance(inner, Tensor) else inner


def _variable(rebuilder: Rebuilder, record: Record) -> Any:
    """A Parameter or Variable pickled as its class, with the tensor as its argument or leading its state."""
    return rebuilder.meaning(record.arguments[0] if record.arguments else record.state[0])


def _subclass(rebuilder: Rebuilder, record: Record) -> Any:
    """(rebuild function, class, that function's arguments, state)"""
    function, subclass, arguments, state = record.arguments
    if isinstance(subclass, Global) and subclass.startswith("torch.distributed."):
        if subclass.endswith(".ShardedTensor"):
            return _sharded_tensor(rebuilder, record)
        if subclass.endswith(".DTensor"):
            _, dtype, shape = arguments[:3]
            return Tensor(RankPiece(torch_dtype(dtype), state), Layout.row_major(as_shape(rebuilder.integers(shape))))
    inner = rebuilder.meaning(Record(function, arguments))
    if isinstance(inner, Record):
        return Annotated(None, (dict(enumerate(arguments)), state))
    return _with_state(inner, state)


def _sharded_tensor(rebuilder: Rebuilder, record: Record) -> Tensor:
    problem = (
        "it is one rank's part of an FSDP1 ShardedTensor, which tensorsmith doesn't merge. "
        "Save the model with torch.distributed.checkpoint, or as a full state dict"
    )
    return Tensor(Absent(opaque("sharded"), problem), Layout((), ()))


def _moved_from_host(rebuilder: Rebuilder, record: Record) -> Tensor:
    """XLA and similar devices save (host tensor or array, dtype, device, requires_grad)."""
    return rebuilder.tensor(record.arguments[0]).astype(torch_dtype(record.arguments[1]))


def _meta_tensor(rebuilder: Rebuilder, record: Record) -> Tensor:
    dtype, shape = record.arguments[:2]
    absent = Absent(torch_dtype(dtype), "it is a meta tensor, saved without any data")
    return Tensor(absent, Layout.row_major(as_shape(rebuilder.integers(shape))))


def _wrapper(rebuilder: Rebuilder, record: Record) -> Annotated:
    return Annotated(None, None)


def _nested_tensor(rebuilder: Rebuilder, record: Record) -> Tensor:
    return Tensor(Absent(opaque("nested"), "it is a nested tensor, which has no single shape"), Layout((), ()))


def _sparse(rebuilder: Rebuilder, record: Record) -> Tensor:
    """(layout, (indexes..., values, shape[, is coalesced]))"""
    from tensorsmith.formats.pytorch import compact

    layout, parts = record.arguments
    layout = (layout.arguments[0] if isinstance(layout, Record) else layout).removeprefix("torch.")
    count = 2 if layout == "sparse_coo" else 3
    *indexes, values = map(rebuilder.tensor, parts[:count])
    return compact.sparse(layout, indexes, values, as_shape(rebuilder.integers(parts[count])), rebuilder.path)


def _quantized(rebuilder: Rebuilder, record: Record) -> Tensor:
    """(storage, offset, shape, strides, (scheme, scales, zero points[, axis]), requires_grad, hooks)"""
    from tensorsmith.formats.pytorch import compact

    storage, offset, shape, strides, (_, scales, zero_points, *axis) = record.arguments[:5]
    if isinstance(storage, StorageView) and "x" in storage.whole.class_name:  # QUInt4x2 and QUInt2x4
        return compact.undecoded("packed quantised", DTYPES["float32"], as_shape(rebuilder.integers(shape)))

    def factors(value: Any) -> Tensor:
        if isinstance(value := rebuilder.meaning(value), Tensor):
            return value
        numbers = value if isinstance(value, list | tuple) else [value]
        rebuilder.steps.spend(len(numbers))
        data = InMemory(rebuilder.path, struct.pack(f"<{len(numbers)}d", *numbers))
        return stored_tensor(data, 0, DTYPES["float64"], (len(numbers),))

    codes = rebuilder.view(storage, offset, shape, strides)
    return compact.quantized(codes, factors(scales), factors(zero_points), axis[0] if axis else None)


def _first_argument(rebuilder: Rebuilder, record: Record) -> Any:
    return rebuilder.meaning(record.arguments[0]) if record.arguments else []


def _joined(separator: str) -> Callable[[Rebuilder, Record], Any]:
    def join(rebuilder: Rebuilder, record: Record) -> Any:
        if not all(isinstance(part, str | int) for part in record.arguments):
            return record
        parts = list(map(str, record.arguments))
        rebuilder.steps.spend(sum(map(len, parts)) // 64)
        return separator.join(parts).replace("//", "/", 1)

    return join


def _bytes(rebuilder: Rebuilder, record: Record) -> Any:
    content = arrays.unwrapped_bytes(record)
    if isinstance(content, Blob):
        return arrays.latin1_bytes(content) if content.kind == "text" else content
    storage = arrays.stored_bytes(content, rebuilder)
    return storage.read(0, storage.size)


def _masked_array(rebuilder: Rebuilder, record: Record) -> Annotated:
    values, mask = arrays.masked(rebuilder, record)
    return Annotated(values, {"mask": mask})


def _persistent_object(rebuilder: Rebuilder, record: Record) -> Any:
    """StyleGAN and its successors pickle an object as a dict of its class's source code and its state."""
    match record.arguments:
        case (dict() as description,) if "state" in description:
            return Annotated(None, description["state"])
    return record


def _uninitialized(rebuilder: Rebuilder, record: Record) -> Tensor:
    return Tensor(Absent(opaque("unknown"), "it belongs to a lazy module that was never run"), Layout((), ()))


_HANDLERS: dict[str, Callable[[Rebuilder, Any], Any]] = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
    "torch._utils._rebuild_wrapper_subclass": _wrapper,
    "torch._utils._rebuild_device_tensor_from_numpy": _moved_from_host,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _moved_from_host,
    "torch._utils._rebuild_xla_tensor": _moved_from_host,
    "torch._utils._rebuild_sparse_tensor": _sparse,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_qtensor": _quantized,
    "torch._utils._rebuild_nested_tensor": _nested_tensor,
    "torch.distributed._shard.sharded_tensor.api.ShardedTensor": _sharded_tensor,
    "torch.nn.parameter.Parameter": _variable,
    "torch.autograd.variable.Variable": _variable,
    "torch.storage._load_from_bytes": lambda self, record: self.meaning(_nested_storage(self, record)),
    "torch.nn.parameter.UninitializedParameter": _uninitialized,
    "torch.nn.parameter.UninitializedBuffer": _uninitialized,
    "torch.fx.graph_module.reduce_graph_module": lambda self, record: Annotated(None, record.arguments[0]),
    "numpy.ma.core._mareconstruct": _masked_array,
    "numpy.frombuffer": arrays.flat_buffer,
    "array.array": arrays.listed_array,
    "array._array_reconstructor": arrays.standard_array,
    "collections.Counter": _first_argument,
    "torch.Size": _first_argument,
    "torch.device": _joined(":"),
    "builtins.set": _first_argument,
    "builtins.frozenset": _first_argument,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "_codecs.encode": _bytes,
}
for _function in ("restore_type_tag", "build_intlist", "build_doublelist", "build_boollist", "build_tensorlist"):
    _HANDLERS[f"torch.jit._pickle.{_function}"] = _first_argument
for _prefix in CLASS_PREFIXES:
    _HANDLERS[f"torch.{_prefix}Tensor"] = _HANDLERS[f"torch.cuda.{_prefix}Tensor"] = _typed_tensor
for _module in ("torch._tensor", "torch.tensor"):
    _HANDLERS[f"{_module}._rebuild_from_type"] = _HANDLERS[f"{_module}._rebuild_from_type_v2"] = _subclass
for _module in ("numpy.core", "numpy._core"):
    _HANDLERS[f"{_module}.multiarray._reconstruct"] = arrays.reconstructed
    _HANDLERS[f"{_module}.numeric._frombuffer"] = arrays.from_buffer
    _HANDLERS[f"{_module}.multiarray.scalar"] = arrays.scalar
for _class in ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath"):
    _HANDLERS[f"pathlib.{_class}"] = _HANDLERS[f"pathlib._local.{_class}"] = _joined("/")

_HANDLERS["builtins.tuple"], _HANDLERS["builtins.eval"] = paddle.named_tensor, paddle.dense_tensor
for _function in ("array._reconstruct_array", "device_array.reconstruct_device_array"):
    _HANDLERS[f"jax._src.{_function}"] = arrays.jax_array
# By the function's name alone, since each project has its own copy of the module.
_IN_ANY_MODULE = {"_reconstruct_persistent_obj": _persistent_object}

_RUN_OTHER_CODE = ("torch.fx.", "torch.distributed.", "jax.", "builtins.eval")
_FAMILIAR = {name for name in _HANDLERS if not name.startswith(_RUN_OTHER_CODE)} | {
    "collections.OrderedDict",
    "numpy.dtype",
    "numpy.ndarray",
    "torch.Tensor",
    "torch.serialization._get_layout",
}


def is_foreign(name: Global) -> bool:
    """Whether loading the file in the usual way would import or call something beyond tensors and containers."""
    is_storage = name.startswith("torch.") and name.endswith("Storage")
    is_constant = name.startswith("torch.") and (torch_dtype(name).kind != "opaque" or name.startswith("torch.per_"))
    return not (name in _FAMILIAR or is_storage or is_constant)
