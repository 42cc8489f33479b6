"""A tensor's values in a protobuf message, as ONNX and TensorFlow store them: raw bytes, or a repeated field."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout
from tensorsmith.base.units import KIB
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.errors import FormatError
from tensorsmith.formats.base import stored_tensor
from tensorsmith.formats.protobuf import BYTES, LONGEST_VARINT, WIDTHS, Field
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.sources.stored import Stored
from tensorsmith.storage.base import Storage

if TYPE_CHECKING:
    import numpy

_RUN_BYTES = 32 * KIB  # decoding takes some forty times as much
_STEPS_OF_ANOTHER_RUN = 50  # decoding one takes a dozen calls of NumPy, however short it is
_NOT_LAST_BYTES = bytes(range(0x80, 0x100))  # of a varint


class Run(NamedTuple):
    start: int
    stop: int
    packed: bool  # if not, a tag of one byte lies between each value and the next


def add_run(runs: list[Run], field: Field, steps: limits.Budget) -> None:
    """Neighbours are joined, so that a million unpacked values don't make a million entries."""
    packed = field.wire == BYTES
    if runs and not packed:
        start, stop, last_is_packed = runs[-1]
        if not last_is_packed and field.start == stop + 1 and field.stop - start <= _RUN_BYTES:
            runs[-1] = Run(start, field.stop, False)
            return
    if field.start < field.stop:
        steps.spend(_STEPS_OF_ANOTHER_RUN if runs else 0)
        runs.append(Run(field.start, field.stop, packed))


class Repeated:
    """The numbers of a repeated field. The first use makes an index, from which any part can be decoded."""

    def __init__(self, storage: Storage, runs: Sequence[Run], wire: int) -> None:
        self.path = storage.path
        self._storage, self._runs, self._width = storage, runs, WIDTHS.get(wire)

    @cached_property
    def _index(self) -> tuple[list[int], list[Run]]:
        """Short runs of whole values, and how many values come before each and in all."""
        firsts, pieces = [0], []
        for start, stop, packed in self._runs:
            while start < stop:
                end = min(start + _RUN_BYTES, stop)
                if end < stop and not self._width:
                    tail = self._storage.read(end - LONGEST_VARINT, LONGEST_VARINT)
                    end -= next((back for back, byte in enumerate(reversed(tail)) if byte < 0x80), 0)
                pieces.append(Run(start, end, packed))
                firsts.append(firsts[-1] + self._count_in(pieces[-1]))
                start = end
        return firsts, pieces

    def _count_in(self, run: Run) -> int:
        """Without NumPy, since listing a graph counts the values of each constant."""
        size, tag_bytes = run.stop - run.start, 0 if run.packed else 1
        if self._width:
            count, rest = divmod(size + tag_bytes, self._width + tag_bytes)
            is_whole = not rest
        else:
            data = self._storage.read(run.start, size)
            varints = len(data.translate(None, _NOT_LAST_BYTES))
            count = varints if run.packed else (varints + 1) // 2  # a tag is a varint too
            is_whole = data[-1] < 0x80
        if not is_whole:
            raise FormatError(f"{self.path}: the file is damaged at byte {run.stop:,}: a number doesn't end")
        return count

    def _decode(self, run: Run) -> numpy.ndarray[Any, Any]:
        import numpy

        data = numpy.frombuffer(self._storage.read(run.start, run.stop - run.start), numpy.uint8)
        if self._width and not run.packed:
            data = numpy.delete(data, slice(self._width, None, self._width + 1))
        if self._width:
            return data.view(f"<u{self._width}")
        stops = numpy.flatnonzero(data < 0x80) + 1
        lengths = numpy.diff(stops, prepend=0)
        places = numpy.arange(len(data)) - numpy.repeat(stops - lengths, lengths)
        digits = (data & 0x7F).astype(numpy.uint64) << (7 * places).astype(numpy.uint64)
        return numpy.add.reduceat(digits, stops - lengths)[:: 1 if run.packed else 2]

    def count(self) -> int:
        return self._index[0][-1]

    def read(self, start: int, stop: int) -> Iterator[numpy.ndarray[Any, Any]]:
        """The bits of these values as unsigned integers, a few at a time."""
        firsts, pieces = self._index
        while start < stop:
            number = bisect_right(firsts, start) - 1
            yield self._decode(pieces[number])[start - firsts[number] : stop - firsts[number]]
            start = firsts[number + 1]


class _Numbers(Storage):
    """The bytes that a field of numbers would be as raw data. Counting them must wait: it reads them all."""

    def __init__(self, name: str, numbers: Repeated, dtype: DType, size: int) -> None:
        super().__init__(numbers.path, dtype.nbytes(size))
        self._name, self._numbers, self._block = name, numbers, dtype.block_bytes
        self._is_six_bit = dtype.name.startswith("float6_")
        self._per_block = 2 if dtype.kind == "complex" else 1  # numbers in a block
        if self._is_six_bit:
            self._per_block = 4

    def _numbers_in(self, nbytes: int) -> int:
        return nbytes // self._block * self._per_block

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        import numpy

        found, needed = self._numbers.count(), self._numbers_in(self.size)
        if found != needed:
            raise FormatError(
                f"{self.path}: the file is damaged: {self._name!r} needs {needed:,} numbers, but has {found:,}. "
                f"To go on without it, use --exclude."
            )
        word = f"<u{max(1, self._block // self._per_block)}"
        for offset, size in zip(offsets, sizes, strict=True):
            first, count = self._numbers_in(offset), self._numbers_in(size)
            parts = (part.astype(word).tobytes() for part in self._numbers.read(first, first + count))
            data = b"".join(parts)
            if self._is_six_bit:
                bits = numpy.unpackbits(numpy.frombuffer(data, "u1")[:, None], axis=1, count=6, bitorder="little")
                data = numpy.packbits(bits, bitorder="little").tobytes()
            out[:size], out = data, out[size:]


def of_unknown_type(dtype: DType, layout: Layout) -> Tensor:
    return Tensor(Absent(dtype, f"its type is {dtype}, for which tensorsmith has no dtype"), layout)


def of_wrong_size(dtype: DType, layout: Layout, given: int) -> Tensor:
    problem = f"its shape and dtype need {dtype.nbytes(layout.size):,} bytes, but the file gives it {given:,}"
    return Tensor(Broken(dtype, problem), layout)


def raw_tensor(storage: Storage, start: int, stop: int, dtype: DType, layout: Layout) -> Tensor:
    if stop - start != dtype.nbytes(layout.size):
        return of_wrong_size(dtype, layout, stop - start)
    return stored_tensor(storage, start, dtype, layout.shape)


def repeated_tensor(
    storage: Storage, name: str, runs: Sequence[Run], wire: int, dtype: DType, layout: Layout
) -> Tensor:
    """`wire` is the wire type of one number."""
    if not runs:
        return raw_tensor(storage, 0, 0, dtype, layout)
    if wire in WIDTHS and len(runs) == 1 and runs[0].packed:
        return raw_tensor(storage, runs[0].start, runs[0].stop, dtype, layout)
    given = sum(run.stop - run.start for run in runs)
    if not 0 < layout.size // dtype.block_size <= given:  # a number takes a byte at least
        return of_wrong_size(dtype, layout, given)
    numbers = _Numbers(name, Repeated(storage, runs, wire), dtype, layout.size)
    return Tensor(Stored(numbers, dtype), layout)
