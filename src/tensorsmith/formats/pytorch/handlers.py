"""The calls in a pickle that stand for tensors and for plain values, and a handler for each."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any

from tensorsmith.base.layout import Layout, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, opaque
from tensorsmith.formats.base import stored_tensor
from tensorsmith.formats.pytorch import arrays, joblib, paddle, rank_pieces
from tensorsmith.formats.pytorch.rebuild import Handler, Rebuilder
from tensorsmith.formats.pytorch.records import Annotated, Blob, Global, Record
from tensorsmith.formats.pytorch.storages import CLASS_PREFIXES, StorageView, torch_dtype
from tensorsmith.formats.pytorch.wrapped_bytes import latin1_bytes, unwrapped_bytes
from tensorsmith.sources.source import Absent
from tensorsmith.sources.stored import SignFlipped
from tensorsmith.storage.base import InMemory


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
    has_state = len(record.arguments) > 3
    return _with_state(inner, record.arguments[3]) if has_state and isinstance(inner, Tensor) else inner


def _variable(rebuilder: Rebuilder, record: Record) -> Any:
    """A Parameter or Variable pickled as its class, with the tensor as its argument or leading its state."""
    return rebuilder.meaning(record.arguments[0] if record.arguments else record.state[0])


def _subclass(rebuilder: Rebuilder, record: Record) -> Any:
    """(rebuild function, class, that function's arguments, state)"""
    function, subclass, arguments, state = record.arguments
    if isinstance(subclass, Global) and subclass.startswith("torch.distributed."):
        if subclass.endswith(".ShardedTensor"):
            return rank_pieces.sharded_tensor(rebuilder, state)
        if subclass.endswith(".DTensor"):
            return rank_pieces.dtensor(rebuilder, arguments, state)
    if isinstance(subclass, Global) and subclass.endswith(".NF4Tensor") and isinstance(state, dict):
        state = {**state, "shape": list(rebuilder.integers(arguments[2]))}  # which its flat attributes don't show
    inner = rebuilder.meaning(Record(function, arguments))
    if isinstance(inner, Record):
        return Annotated(None, (dict(enumerate(arguments)), state))
    return _with_state(inner, state)


def _sharded_tensor(rebuilder: Rebuilder, record: Record) -> Tensor:
    """As it was pickled before it became a subclass of Tensor."""
    return rank_pieces.sharded_tensor(rebuilder, record.state)


def _moved_from_host(rebuilder: Rebuilder, record: Record) -> Tensor:
    """XLA and similar devices save (host tensor or array, dtype, device, requires_grad)."""
    return rebuilder.tensor(record.arguments[0]).astype(torch_dtype(record.arguments[1]))


def _meta_tensor(rebuilder: Rebuilder, record: Record) -> Tensor:
    dtype, shape = record.arguments[:2]
    absent = Absent(torch_dtype(dtype), "it is a meta tensor, saved without any data")
    return Tensor(absent, Layout.row_major(as_shape(rebuilder.integers(shape))))


def _wrapper_subclass(rebuilder: Rebuilder, record: Record) -> Annotated:
    """It has no data of its own, only the attributes that `_subclass` adds."""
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
    storage = rebuilder.storage(storage)
    if isinstance(storage, StorageView) and "x" in storage.whole.class_name:  # QUInt4x2 and QUInt2x4
        return compact.undecoded("packed quantised", DTYPES["float32"], as_shape(rebuilder.integers(shape)))

    def factors(value: Any) -> Tensor:
        value = rebuilder.meaning(value)
        if isinstance(value, Tensor):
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
    content = unwrapped_bytes(record)
    if isinstance(content, Blob):
        return latin1_bytes(content) if content.kind == "text" else content
    if not isinstance(content, str | bytes):  # such as a length, or a list of numbers
        return record
    storage = rebuilder.stored_bytes(content)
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


def _frozen_dict(rebuilder: Rebuilder, record: Record) -> Any:
    """Flax pickles one as a call with a plain dict."""
    is_usual = len(record.arguments) == 1 and record.state is None
    return rebuilder.meaning(record.arguments[0]) if is_usual else record


def _uninitialized(rebuilder: Rebuilder, record: Record) -> Tensor:
    return Tensor(Absent(opaque("unknown"), "it belongs to a lazy module that was never run"), Layout((), ()))


_HANDLERS: dict[str, Handler] = {
    "torch._utils._rebuild_tensor": _tensor_v2,
    "torch._utils._rebuild_tensor_v2": _tensor_v2,
    "torch._utils._rebuild_tensor_v3": _tensor_v3,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._utils._rebuild_meta_tensor_no_storage": _meta_tensor,
    "torch._utils._rebuild_wrapper_subclass": _wrapper_subclass,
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
    "torch.storage._load_from_bytes": lambda rebuilder, record: rebuilder.meaning(rebuilder.storage(record)),
    "torch.nn.parameter.UninitializedParameter": _uninitialized,
    "torch.nn.parameter.UninitializedBuffer": _uninitialized,
    "torch.fx.graph_module.reduce_graph_module": lambda _, record: Annotated(None, record.arguments[0]),
    "flax.core.frozen_dict.FrozenDict": _frozen_dict,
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
    "builtins.tuple": paddle.named_tensor,
    "builtins.eval": paddle.dense_tensor,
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
for _function in ("array._reconstruct_array", "device_array.reconstruct_device_array"):
    _HANDLERS[f"jax._src.{_function}"] = arrays.reduced_array
_HANDLERS["dill._dill._create_array"] = _HANDLERS["dill.dill._create_array"] = arrays.dill_array
# By the function's name alone, since each project has its own copy of the module.
_IN_ANY_MODULE = {
    "_reconstruct_persistent_obj": _persistent_object,
    "NDArrayWrapper": arrays.in_side_file,
    "ZNDArrayWrapper": arrays.in_side_file,
}

# We read these, but they count as foreign, since loading them in the usual way runs other code.
_RUN_OTHER_CODE = ("torch.fx.", "torch.distributed.", "jax.", "flax.", "dill.", "builtins.eval")
_FAMILIAR = {name for name in _HANDLERS if not name.startswith(_RUN_OTHER_CODE)} | {
    "collections.OrderedDict",
    joblib.WRAPPER,
    "numpy.dtype",
    "numpy.ndarray",
    "torch.Tensor",
    "torch.serialization._get_layout",
}


def _handler_for(value: Any) -> Handler | None:
    if isinstance(value, Record):
        return _HANDLERS.get(value.name) or _IN_ANY_MODULE.get(value.name.rpartition(".")[2])
    if type(value) is StorageView:
        return _bare_storage
    if type(value) is dict and (paddle.NAME_TABLE in value or paddle.SLICE_TABLE in value):
        return paddle.state_dict
    return None


def rebuilder_for(path: str) -> Rebuilder:
    return Rebuilder(path, _handler_for)


def is_foreign(name: Global) -> bool:
    """Whether loading the file in the usual way would import or call something beyond tensors and containers."""
    is_storage = name.startswith("torch.") and name.endswith("Storage")
    is_constant = name.startswith("torch.") and (torch_dtype(name).kind != "opaque" or name.startswith("torch.per_"))
    return not (name in _FAMILIAR or is_storage or is_constant)
