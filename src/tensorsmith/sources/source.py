"""A Source is a flat sequence of elements that can fill a caller's buffer. Sources wrap each other."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

from tensorsmith.base.layout import Layout, boxes_of_range
from tensorsmith.base.units import MIB
from tensorsmith.dtype import DType
from tensorsmith.engines.base import Block, Engine
from tensorsmith.errors import ClosedError, FormatError
from tensorsmith.sources.gather import gather_in_runs
from tensorsmith.storage.base import Storage

# Working memory for one chunk, all of its buffers together. It stays in the processor's cache.
CHUNK_BYTES = 2 * MIB
# A chunk of a transposed tensor takes one short run from each column, so it needs many rows.
WIDE_CHUNK_BYTES = 32 * MIB

# Elements that are decoded from a compact form as they are read. A job writes them only if it is told to.
Tag = Literal["sparse", "quantized"]


class Part(NamedTuple):
    """Marks the stored codes or scales of a quantised weight, which mean nothing by themselves.

    Like parts of like weights share one.
    """

    scheme: Any  # a quantization.Scheme
    suffix: str  # of its name, after the stem that the weight's other parts have too
    layout: Layout | None  # as it was found. None once its elements are cast, picked or joined with others

    @property
    def is_codes(self) -> bool:
        return bool(self.suffix == self.scheme.suffixes[0])


def inherited(part: Part | None) -> Part | None:
    return part and part._replace(layout=None)


class Location(NamedTuple):
    """Where a stored tensor lies. The two starts are None if the file holds it compressed or encoded."""

    file: str
    storage_key: str | None
    storage_data_start: int | None  # bytes from the start of the file
    storage_elements: int
    storage_offset: int  # elements from the start of the storage
    data_start: int | None  # bytes from the start of the file to the tensor's first element


class Source(ABC):
    """Buffers are host memory, little-endian, and exactly as long as what is asked for.

    Positions count elements. Callers keep them inside the source and on whole blocks of its dtype.
    """

    __slots__ = ("dtype", "part")

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.part: Part | None = None  # set once, when its model is opened

    @abstractmethod
    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        """Fill `out` with these runs of elements, end to end."""

    def gather(self, layout: Layout, out: memoryview) -> None:
        """Fill `out` with the elements of a view, in row-major order."""
        gather_in_runs(self.read_runs, self.dtype, layout, out)

    def read_range(self, layout: Layout, start: int, stop: int, out: memoryview) -> None:
        """Fill `out` with the elements of a view from one row-major position to another."""
        if layout.is_contiguous:
            self.read_runs((layout.offset + start,), (stop - start,), out)
            return
        for box, part in self._boxes(layout, start, stop, out):
            self.gather(box, part)

    def read_cast(self, start: int, count: int, dtype: DType, out: memoryview) -> bool:
        """A shortcut for a Cast around it. False if there is none or a value overflows: the Cast then does it all."""
        return False

    def _boxes(self, layout: Layout, start: int, stop: int, out: Block) -> Iterator[tuple[Layout, Block]]:
        merged = layout.merged()
        for corner, extent in boxes_of_range(merged.shape, start, stop):
            box = merged.box(corner, extent)
            nbytes = self.dtype.nbytes(box.size)
            yield box, out[:nbytes]
            out = out[nbytes:]

    @property
    def batch_key(self) -> Hashable | None:
        """Equal for sources that `read_batch` can read together. None for one that is read alone, as a stream is."""
        return None

    def read_batch(self, batch: Sequence[Self], starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        """Fill `out` with one short run from each of some sources that have this one's `batch_key`, end to end.

        An error may name the wrong one of them. To learn which is at fault, read them one at a time.
        """
        at = 0
        for source, start, count in zip(batch, starts, counts, strict=True):
            end = at + source.dtype.nbytes(count)
            source.read_runs((start,), (count,), out[at:end])
            at = end

    def send(self, layout: Layout, start: int, stop: int, engine: Engine, out: Block) -> None:
        """As `read_range`, into an engine's memory. A source that can do better than the host's detour does."""
        with engine.uploading(out) as host:
            self.read_range(layout, start, stop, host)

    def is_on(self, engine: Engine) -> bool:
        """Whether `send` to this engine leaves the host out altogether."""
        return False

    def resident(self) -> memoryview | None:
        """All the elements, if they are in host memory already."""
        return None

    def mapped(self, start: int, stop: int) -> memoryview | None:
        """These elements in a private map of their file. Streaming avoids this: mapped pages count as memory."""
        return None

    def location(self, layout: Layout) -> Location | None:
        return None

    @property
    def identity(self) -> Hashable:
        """Equal for sources that are known, without reading them, to hold the same elements."""
        return self

    @property
    def tag(self) -> Tag | None:
        return None

    @property
    def problem(self) -> str | None:
        """Why the elements can't be read, if they can't."""
        for source in self.inputs:
            if problem := source.problem:
                return problem
        return None

    @property
    def inputs(self) -> Sequence[Source]:
        """The sources that this one reads."""
        return ()

    @property
    def sequential(self) -> Storage | None:
        """What it reads that can only be decoded from the start, such as a deflated member. The first, of several."""
        for source in self.inputs:
            if stream := source.sequential:
                return stream
        return None

    @property
    def footprint(self) -> float:
        """Bytes of buffers that reading takes for each element, the caller's included."""
        return self.dtype.itemsize

    def chunk_bytes(self, layout: Layout) -> int:
        """How much working memory a chunk of this view should get."""
        return WIDE_CHUNK_BYTES if layout.is_transposed else CHUNK_BYTES

    @property
    def relative_error(self) -> float | None:
        """Of codes that it has computed: the root mean square of their error, over that of the values."""
        return None

    @property
    def granule(self) -> int:
        """Elements that are computed together. A chunk has a multiple of them, or their work would be repeated."""
        return 1


def sources_under(source: Source) -> Iterator[tuple[int, Source]]:
    """Itself and all that it reads, each with its depth, in order. One that is reached twice comes twice."""
    pending = [(0, source)]
    while pending:
        depth, source = pending.pop()
        yield depth, source
        pending += [(depth + 1, each) for each in reversed(source.inputs)]


class Derived(Source):
    """A source whose element at each position is computed from another's."""

    __slots__ = ("inner",)

    def __init__(self, inner: Source, dtype: DType) -> None:
        Source.__init__(self, dtype)
        self.inner = inner
        self.part = inherited(inner.part)

    @property
    def problem(self) -> str | None:
        return self.inner.problem

    @property
    def inputs(self) -> Sequence[Source]:
        return (self.inner,)

    @property
    def sequential(self) -> Storage | None:
        return self.inner.sequential

    @property
    def footprint(self) -> float:
        """For one that works in the caller's buffer."""
        return self.inner.footprint * self.dtype.itemsize / self.inner.dtype.itemsize

    def chunk_bytes(self, layout: Layout) -> int:
        return self.inner.chunk_bytes(layout)


class Tagged(Derived):
    """The same elements, with another tag or none."""

    __slots__ = ("_tag",)

    def __init__(self, inner: Source, tag: Tag | None) -> None:
        super().__init__(inner, inner.dtype)
        self._tag = tag

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        self.inner.read_runs(starts, counts, out)

    def gather(self, layout: Layout, out: memoryview) -> None:
        self.inner.gather(layout, out)

    @property
    def tag(self) -> Tag | None:
        return self._tag

    @property
    def identity(self) -> Hashable:
        return self.inner.identity


class Absent(Source):
    """An entry that can be listed but not read, such as a meta tensor. It is harmless until selected."""

    __slots__ = ("_problem",)

    remedy = "--exclude"  # the option with which a job can go on

    def __init__(self, dtype: DType, problem: str) -> None:
        super().__init__(dtype)
        self._problem = problem

    @property
    def problem(self) -> str:
        return self._problem

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        raise FormatError(f"the tensor can't be read: {self._problem}")


class Broken(Absent):
    """An entry that shows the checkpoint to be faulty. Opening fails unless it is filtered out."""

    __slots__ = ()


class Closed(Source):
    """What is left of a stored tensor after its `close()`."""

    __slots__ = ()

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        raise ClosedError("the tensor is closed")
