"""The data files of torch.distributed.checkpoint: items end to end, each opened when it is first read."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.errors import FormatError
from tensorsmith.formats import safetensors
from tensorsmith.formats.base import Input, parse_json, parsing
from tensorsmith.formats.partial import OFFSETS_KEY
from tensorsmith.formats.pytorch.containers import load_zip
from tensorsmith.formats.pytorch.handlers import rebuilder_for
from tensorsmith.sources.rearranged import Rearranged
from tensorsmith.sources.source import Broken, Location, Source
from tensorsmith.storage.archive import SIGNATURE, Archive
from tensorsmith.storage.base import Storage

# A chunk must be opened once only, since its checksum is tallied on the storage that opening makes.
_opening = threading.Lock()


class DataFile:
    def __init__(self, file: Input) -> None:
        self._file = file
        self.storage = file.storage
        self._blobs: dict[int, tuple[Checkpoint, dict[str, dict[str, list[int]]]]] = {}

    def from_blob(self, offset: int, name: str, corner: Shape) -> Tensor:
        """In the safetensors mode, all of a file's tensors are in one blob that runs to its end."""
        if offset not in self._blobs:
            blob = Input.of(self.storage.window(offset, self.storage.size - offset), self._file.scope)
            if not safetensors.sniff(blob):
                raise blob.error(f"the file is damaged: there is no zip or safetensors data at byte {offset:,}")
            content = safetensors.read(blob)
            self._blobs[offset] = content, parse_json(content.metadata[OFFSETS_KEY], blob.path)
        content, corners = self._blobs[offset]
        if name not in content or tuple(corners[name]["saved_offsets"]) != corner:
            raise self._file.error("the file lacks that piece. It may be from a different save")
        return content[name]


class Item(NamedTuple):
    """A range that is known to be inside its file."""

    file: DataFile
    offset: int
    length: int

    @property
    def storage(self) -> Storage:
        return self.file.storage.window(self.offset, self.length)

    @property
    def is_archive(self) -> bool:
        return self.storage.read(0, min(self.length, len(SIGNATURE))) == SIGNATURE


class Chunk(Source):
    """One box of a tensor, in row-major order. Damage inside it shows when it is read."""

    __slots__ = ("_corner", "_file", "_length", "_name", "_offset", "_shape", "_source", "_start")

    def __init__(self, item: Item, name: str, dtype: DType, corner: Shape, shape: Shape) -> None:
        super().__init__(dtype)
        # No tuple is kept, since there may be hundreds of thousands of chunks.
        self._file, self._offset, self._length = item
        self._name, self._corner, self._shape = name, corner, shape
        self._source: Source | None = None
        self._start = 0

    def _load(self) -> Tensor:
        item, path = Item(self._file, self._offset, self._length), self._file.storage.path
        with parsing(path):
            if item.is_archive:
                tensor = rebuilder_for(path).tensor(load_zip(Archive(item.storage)).pickle.root)
            else:
                tensor = item.file.from_blob(item.offset, self._name, self._corner)
        if problem := tensor.source.problem:
            raise FormatError(f"{path}: {problem}")
        if (tensor.dtype, tensor.shape) != (self.dtype, self._shape):
            raise FormatError(
                f"{path}: it has {tensor.dtype} {tensor.shape} where the metadata says {self.dtype} {self._shape}. "
                f"The folder may mix the files of different saves"
            )
        return tensor

    def _open(self) -> tuple[Source, int]:
        """A source that has the elements in order, and where they start in it."""
        if self._source is None:
            with _opening:
                if self._source is None:
                    source, self._start = self._in_order()
                    self._source = source  # last, since it is read without the lock
        return self._source, self._start

    def _in_order(self) -> tuple[Source, int]:
        try:
            tensor = self._load()
        except FormatError as error:  # kept for the read, so that `verify` goes on to the other tensors
            return Broken(self.dtype, f"the piece of {self._name!r} at {self._corner}: {error}"), 0
        if tensor.is_contiguous:
            return tensor.source, tensor.layout.offset
        return Rearranged(tensor.source, tensor.layout, [0], [tensor.size]), 0

    def _shifted(self, layout: Layout) -> tuple[Source, Layout]:
        source, offset = self._open()
        return source, Layout(layout.shape, layout.strides, layout.offset + offset)

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        source, offset = self._open()
        source.read_runs([offset + start for start in starts], counts, out)

    def gather(self, layout: Layout, out: memoryview) -> None:
        source, layout = self._shifted(layout)
        source.gather(layout, out)

    def chunk_bytes(self, layout: Layout) -> int:
        source, layout = self._shifted(layout)
        return source.chunk_bytes(layout)

    def location(self, layout: Layout) -> Location | None:
        source, layout = self._shifted(layout)
        return source.location(layout)

    @property
    def problem(self) -> None:
        """Listing asks this of every tensor, so it opens nothing."""
        return None

    @property
    def sequential(self) -> None:
        """torch deflates no piece. Planning asks this of every tensor, so it opens nothing either."""
        return None

    @property
    def inputs(self) -> Sequence[Source]:
        return (self._open()[0],)
