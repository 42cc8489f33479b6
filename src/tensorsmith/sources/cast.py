"""Elements of another source, in another dtype."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Literal, Self, get_args

from tensorsmith.base.layout import Layout
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.engines import kernels
from tensorsmith.engines.base import Block, Engine
from tensorsmith.engines.cpu import CPU
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import ArgumentError, CastOverflowError
from tensorsmith.sources.memory import Memory
from tensorsmith.sources.source import Derived, Source
from tensorsmith.sources.view import label_for

Overflow = Literal["error", "saturate", "ieee"]

_LEAVE_WIDER = "Leave it wider (--keep-dtype)"


def as_overflow(policy: str) -> Overflow:
    policies: tuple[Overflow, ...] = get_args(Overflow)
    for known in policies:
        if str(policy).lower() == known:
            return known
    raise ArgumentError(f"overflow is one of error, saturate and ieee, not {policy!r}")


def values_of(data: memoryview, dtype: DType) -> list[bool | int | float | complex]:
    """Elements as Python numbers, which hold every one of them exactly."""
    wide = DTYPES[
        {"bool": "bool", "int": "int64", "uint": "uint64", "complex": "complex128"}.get(dtype.kind, "float64")
    ]
    out = memoryview(bytearray(wide.nbytes(len(data) // dtype.block_bytes * dtype.block_size)))
    kernels.cast(data, dtype, out, wide, saturate=False)
    if dtype.kind == "complex":
        parts = out.cast("d")
        return list(map(complex, parts[::2], parts[1::2]))
    if dtype.kind == "bool":
        return list(out.cast("?"))
    if dtype.kind in ("int", "uint"):
        return list(out.cast("q" if dtype.kind == "int" else "Q"))
    return list(out.cast("d"))


def require_castable(source: Source, dtype: DType, name: str | None) -> None:
    """A source that can't be read passes, and fails for that reason if it is selected."""
    if not (kernels.can_encode(dtype) and (kernels.can_decode(source.dtype) or source.problem)):
        raise ArgumentError(f"{label_for(name)} can't be cast from {source.dtype} to {dtype}")


def overflow_error(name: str | None, value: complex, dtype: DType, widening: str = _LEAVE_WIDER) -> CastOverflowError:
    """`widening` is advice on how to get a dtype that holds the value."""
    shown = f"{value:.9g}" if isinstance(value, float) else value
    return CastOverflowError(
        f"{label_for(name)} holds {shown}, which overflows {dtype}. {widening}, "
        f"clamp such values (--overflow saturate), or allow infinity or NaN (--overflow ieee)."
    )


class Cast(Derived):
    __slots__ = ("_name", "_overflow")

    _widening = _LEAVE_WIDER

    def __init__(self, inner: Source, dtype: DType, overflow: Overflow, name: str | None) -> None:
        """`name` is the tensor's, for errors."""
        require_castable(inner, dtype, name)
        Derived.__init__(self, inner, dtype)
        self._overflow = overflow
        self._name = name

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        inner, block = self.inner.dtype, self.inner.dtype.block_size
        if block > 1 and any(n % block for n in (*starts, *counts)):
            if len(starts) == 1 and counts[0] > 2 * block:
                self._read_around_ends(starts[0], starts[0] + counts[0], out)
            else:
                self._read_split_blocks(starts, counts, out)
        elif len(starts) == 1 and (memory := self.inner.resident()) is not None:
            self._cast(memory[inner.nbytes(starts[0]) : inner.nbytes(starts[0] + counts[0])], out)
        elif len(starts) != 1 or not self.inner.read_cast(starts[0], counts[0], self.dtype, out):
            with Scratch(inner.nbytes(sum(counts))) as raw:
                self.inner.read_runs(starts, counts, raw)
                self._cast(raw, out)

    def _read_around_ends(self, start: int, stop: int, out: memoryview) -> None:
        """Only the first and the last block of a long run are split."""
        block, nbytes = self.inner.dtype.block_size, self.dtype.nbytes
        for first, end in pairwise((start, start + -start % block, stop - stop % block, stop)):
            if first < end:
                self.read_runs((first,), (end - first,), out[nbytes(first - start) : nbytes(end - start)])

    def _read_split_blocks(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        """Decode the whole blocks around each run to float32, which holds them exactly, and cast from there."""
        block, float32 = self.inner.dtype.block_size, DTYPES["float32"]
        firsts = [start - start % block for start in starts]
        lengths = [-(-(start % block + count) // block) * block for start, count in zip(starts, counts, strict=True)]
        offsets, position = [], 0
        for start, length in zip(starts, lengths, strict=True):
            offsets.append(4 * (position + start % block))
            position += length
        with Scratch(4 * position) as decoded, Scratch(4 * sum(counts)) as wanted:
            Cast(self.inner, float32, "ieee", self._name).read_runs(firsts, lengths, decoded)
            kernels.copy_runs(decoded, offsets, [4 * count for count in counts], wanted)
            self._cast(wanted, out, float32)

    def gather(self, layout: Layout, out: memoryview) -> None:
        if layout.is_contiguous or layout.in_blocks(self.inner.dtype.block_size) is None:
            super().gather(layout, out)
            return
        # Gathering first means that elements outside the view can't overflow.
        with Scratch(self.inner.dtype.nbytes(layout.size)) as raw:
            self.inner.gather(layout, raw)
            self._cast(raw, out)

    @property
    def batch_key(self) -> Hashable | None:
        inner = self.inner
        key = inner.batch_key
        if key is None or inner.dtype.block_size > 1:  # a run may split a block
            return None
        return Cast, key, inner.dtype.name, self.dtype.name, self._overflow

    def read_batch(self, batch: Sequence[Self], starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        self.cast_batch([cast.inner for cast in batch], starts, counts, out)

    def cast_batch(
        self, sources: Sequence[Source], starts: Sequence[int], counts: Sequence[int], out: memoryview
    ) -> None:
        """Apply this cast to a run of each source. They have the dtype and the `batch_key` of its own."""
        with Scratch(self.inner.dtype.nbytes(sum(counts))) as raw:
            self.inner.read_batch(sources, starts, counts, raw)
            self._cast(raw, out)

    def _is_done_by(self, engine: Engine) -> bool:
        """Packed types are cast on the host, where their blocks can be split."""
        return self.dtype.block_size == self.inner.dtype.block_size == 1 and engine.can_cast(
            self.inner.dtype, self.dtype
        )

    def is_on(self, engine: Engine) -> bool:
        return self._is_done_by(engine) and self.inner.is_on(engine)

    def send(self, layout: Layout, start: int, stop: int, engine: Engine, out: Block) -> None:
        inner, nbytes = self.inner, self.inner.dtype.nbytes
        if not self._is_done_by(engine):
            super().send(layout, start, stop, engine, out)
        elif isinstance(inner, Memory) and inner.is_on(engine) and layout.is_contiguous:
            self._cast(
                inner.buffer.block[nbytes(layout.offset + start) : nbytes(layout.offset + stop)], out, engine=engine
            )
        else:
            with engine.scratch(nbytes(stop - start)) as raw:
                inner.send(layout, start, stop, engine, raw)
                self._cast(raw, out, engine=engine)

    def _cast(self, raw: Block, out: Block, raw_dtype: DType | None = None, engine: Engine = CPU) -> None:
        raw_dtype = raw_dtype or self.inner.dtype
        if (position := engine.cast(raw, raw_dtype, out, self.dtype, self._overflow)) is not None:
            with engine.downloading(block := memoryview(bytearray(raw_dtype.block_bytes))) as target:
                engine.copy_runs(raw, [raw_dtype.nbytes(position)], [len(block)], target)
            value = values_of(block, raw_dtype)[position % raw_dtype.block_size]
            raise overflow_error(self._name, value, self.dtype, self._widening)

    @property
    def identity(self) -> Hashable:
        return self.inner.identity, self.dtype.name, self._overflow

    @property
    def footprint(self) -> float:
        return self.dtype.itemsize + self.inner.footprint


class Rounded(Cast):
    """The one rounding at the end of some arithmetic. More arithmetic, or a cast that is asked for, goes before it."""

    __slots__ = ()

    _widening = "Ask for a wider dtype (--dtype)"
