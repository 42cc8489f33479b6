"""Works out once what each record of a pickle stands for, and has what the handlers of records share."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, as_integers, as_shape
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DType, opaque
from tensorsmith.errors import TensorsmithError
from tensorsmith.formats.pytorch.containers import load_stream
from tensorsmith.formats.pytorch.records import Annotated, Blob, OldString, Record
from tensorsmith.formats.pytorch.tensor_shortcut import Form, TensorRecord
from tensorsmith.formats.pytorch.unpickle import SharedBudget
from tensorsmith.formats.pytorch.wrapped_bytes import latin1_bytes, unwrapped_bytes
from tensorsmith.sources.deferred import unpaired
from tensorsmith.sources.source import Absent, Broken, Source
from tensorsmith.sources.stored import Stored
from tensorsmith.storage.base import InMemory, Storage
from tensorsmith.storage.decoded import Decoded, Latin1Decoder

Handler: TypeAlias = Callable[["Rebuilder", Any], Any]

_STEPS_OF_A_FAILURE = 20


def _in_unknown_form(record: Record) -> Tensor:
    """An entry in place of an error, which names the place and leaves the rest of the file to be had."""
    problem = (
        f"it is pickled as a call of {record.name:.200}, in a form that tensorsmith doesn't know. "
        f"Unless its own library loads it, the file is damaged"
    )
    return Tensor(Broken(opaque("unknown"), problem), Layout((), ()))


class Rebuilder:
    def __init__(self, path: str, handler_for: Callable[[Any], Handler | None]) -> None:
        self.path = path
        self._handler_for = handler_for
        self._known: dict[int, tuple[Any, Any]] = {}  # by id(): the value, which that keeps alive, and its meaning
        self._layouts: dict[tuple[Any, ...], tuple[Layout, range]] = {}
        self._sound_forms: dict[Form, tuple[DType, Layout, int]] = {}  # with the steps that each tensor costs
        # A pickle can hand one large value to any number of calls, each of which would work through it.
        self.steps = SharedBudget(path)
        self._depth = 0
        self._deepest = limits.NESTING.value

    def meaning(self, value: Any) -> Any:
        """A Tensor, an Annotated, a plain value or container, or the same Record if it is none of those."""
        if type(value) is not TensorRecord:
            return self._from_handler(value)
        if value.tensor is None:
            value.tensor = self._ordinary_tensor(value)
        return value.tensor

    def _from_handler(self, value: Any) -> Any:
        handler = self._handler_for(value)
        if handler is None:
            return value
        known = self._known.get(id(value))
        if known is None:
            known = self._known[id(value)] = value, self._call(handler, value)
        return known[1]

    def _call(self, handler: Handler, value: Any) -> Any:
        self.steps.spend(len(value.arguments) if isinstance(value, Record) else 1)
        self._depth += 1
        if self._depth > self._deepest:
            raise limits.NESTING.refusal(self.path)
        try:
            return handler(self, value)
        except TensorsmithError:
            raise
        except (struct.error, ValueError, TypeError, LookupError, AttributeError):
            if not isinstance(value, Record):
                raise
            self.steps.spend(_STEPS_OF_A_FAILURE)
            return _in_unknown_form(value)
        finally:
            self._depth -= 1

    def _ordinary_tensor(self, record: TensorRecord) -> Any:
        """Only the first of each form goes through the handler's checks. The others differ from it in storage alone."""
        form, storage = record.form, record.storage
        is_usual = record.offset == 0 and storage.problem is None and self._depth < self._deepest
        if is_usual and (known := self._sound_forms.get(form)):
            dtype, layout, steps = known
            self.steps.spend(steps)
            return Tensor(storage.source(dtype), layout)
        handler = self._handler_for(record)
        assert handler is not None
        tensor = self._call(handler, record)
        if is_usual and type(tensor.source) is Stored:
            self._sound_forms[form] = tensor.dtype, tensor.layout, len(record.arguments)
        return tensor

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
        shape = self.integers(shape)
        strides = None if strides is None else self.integers(strides)
        key = shape, strides, offset
        if key not in self._layouts:
            layout = Layout.row_major(as_shape(shape), offset)
            if strides is not None:
                if len(strides) != len(shape):
                    raise ValueError("a tensor whose shape and strides differ in length")
                layout = layout._replace(strides=strides)
            self._layouts[key] = layout, layout.span
        return self._layouts[key]

    def view(self, storage: Any, offset: int, shape: Any, strides: Any, dtype: DType | None = None) -> Tensor:
        """The tensor that views a storage. `dtype` overrides the storage's own."""
        storage = self.storage(storage)
        dtype = dtype or storage.dtype
        if dtype.kind == "opaque":
            absent = Absent(dtype, f"its dtype torch.{dtype} has no defined values")
            return Tensor(absent, self._layout(shape, strides, 0)[0])
        start = storage.offset * storage.dtype.block_bytes // dtype.block_bytes
        length = storage.size * storage.dtype.block_bytes // dtype.block_bytes
        layout, span = self._layout(shape, strides, start + operator.index(offset))
        problem = storage.whole.problem
        stop = min(start + length, storage.whole.nbytes // dtype.block_bytes)
        if span and (span.start < start or span.stop > stop):
            problem = f"it reaches outside its storage, to element {span.stop - start:,} of {length:,}"
        source: Source = Broken(dtype, problem) if problem else storage.whole.source(dtype)
        return as_tensor(unpaired(source, layout))

    def storage(self, value: Any) -> Any:
        """A StorageView. `pickle.dump` of a tensor embeds each storage as a whole legacy file."""
        if isinstance(value, Record) and value.name == "torch.storage._load_from_bytes":
            return load_stream(self.stored_bytes(value.arguments[0]), self.steps).pickle.root
        return value

    def stored_bytes(self, value: Any, size: int | None = None) -> Storage:
        """Bytes in any of their pickled forms. Long ones are never loaded, and given their size they aren't read."""
        value = unwrapped_bytes(value)
        if isinstance(value, Blob):
            if value.kind != "text":
                return value.storage
            if size is not None:
                return Decoded(value.storage, size, Latin1Decoder)
            return latin1_bytes(value).storage
        if isinstance(value, str):
            self.steps.spend(len(value) // 64)
            value = value.raw if isinstance(value, OldString) else value.encode("latin-1")
        if not isinstance(value, bytes):
            raise TypeError("array data that is not bytes")
        return InMemory(self.path, value)
