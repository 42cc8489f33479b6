"""PyTorch's storages: the runs of bytes that tensors view, which a pickle refers to by key."""

from __future__ import annotations

from typing import Any

from tensorsmith.dtype import DTYPES, DType, opaque
from tensorsmith.errors import FormatError
from tensorsmith.formats.base import as_count
from tensorsmith.formats.pytorch.records import Global, Record
from tensorsmith.sources.stored import Stored
from tensorsmith.storage.base import Storage

# The first word of a storage or tensor class, as in FloatStorage and FloatTensor.
CLASS_PREFIXES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
}
_RAW_PREFIXES = {
    "Untyped": "uint8",
    "_Untyped": "uint8",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_STORAGE_DTYPES = {f"{prefix}Storage": DTYPES[name] for prefix, name in (CLASS_PREFIXES | _RAW_PREFIXES).items()}
_DTYPES_BY_GLOBAL = {f"torch.{name}": dtype for name, dtype in _STORAGE_DTYPES.items()}


def torch_dtype(name: Any) -> DType:
    """For a global such as `torch.bfloat16`."""
    if not isinstance(name, Global):
        raise TypeError("a dtype that is not a name")
    name = name.removeprefix("torch.")
    return DTYPES.get(name.replace("float4_e2m1fn_x2", "float4_e2m1fn")) or opaque(name)


def dtype_in_properties(properties: Record) -> DType:
    """Of torch.distributed's TensorProperties, whose state is a dict or a tuple, depending on the release."""
    state = properties.state
    return torch_dtype(state["dtype"] if isinstance(state, dict) else state[0])


def storage_dtype(storage_class: str, path: str) -> DType:
    if dtype := _STORAGE_DTYPES.get(storage_class.rpartition(".")[2]):
        return dtype
    raise FormatError(f"{path}: the storage type {storage_class!r:.200} is unknown")


class TorchStorage:
    """`data` is set once the container has found the bytes, and stays None if it lacks them."""

    __slots__ = ("big_endian", "class_name", "data", "dtype", "key", "size")

    def __init__(self, key: str, class_name: str, dtype: DType, size: int) -> None:
        self.key = key
        self.class_name = class_name
        self.dtype = dtype
        self.size = size
        self.data: Storage | None = None
        self.big_endian = False

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.block_bytes

    @property
    def problem(self) -> str | None:
        if self.data is None:
            return f"its storage {self.key!r} is missing from the file"
        if self.data.size < self.nbytes:
            return f"the file is truncated: storage {self.key!r} has {self.data.size:,} bytes of {self.nbytes:,}"
        return None

    def source(self, dtype: DType) -> Stored:
        assert self.data is not None
        return Stored(self.data, dtype, key=self.key, big_endian=self.big_endian)


class StorageView:
    """A range of a storage, in its elements. Only files from before PyTorch 0.4 have partial ones."""

    __slots__ = ("dtype", "offset", "size", "whole")

    def __init__(self, whole: TorchStorage, dtype: DType, offset: int, size: int) -> None:
        self.whole, self.dtype, self.offset, self.size = whole, dtype, offset, size


class StorageTable:
    """Collects the storages that a pickle refers to."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.by_key: dict[str, TorchStorage] = {}

    def storage(self, key: str, class_name: str, size: int) -> TorchStorage:
        """The first reference to a key decides its class and size."""
        storage = self.by_key.get(key)
        if storage is None:
            dtype = _DTYPES_BY_GLOBAL.get(class_name) or storage_dtype(class_name, self._path)
            storage = self.by_key[key] = TorchStorage(key, class_name, dtype, size)
        return storage

    def resolve(self, identifier: Any) -> Any:
        kind = identifier[0] if isinstance(identifier, tuple) and identifier else None
        if kind == "module":
            return identifier[1]  # a class, followed by its source code, which is of no use to us
        if kind != "storage":
            return Record(None, (identifier,))
        _, class_name, key, _device, size, *view = identifier
        if not isinstance(key, str | int):
            raise TypeError("a storage key that is not text")
        dtype = storage_dtype(class_name, self._path)
        if type(size) is not int or not 0 <= size <= 1 << 62:
            raise ValueError("a storage whose size is not a count")
        storage = self.storage(str(key), class_name, size)
        offset = 0
        if view and view[0] is not None:
            offset, size = map(as_count, view[0][1:])  # after the view's own key
        return StorageView(storage, dtype, offset, size)
