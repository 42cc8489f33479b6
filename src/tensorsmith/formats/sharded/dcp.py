"""torch.distributed.checkpoint: `.metadata` lists each tensor's boxes, and where in a data file each lies.

A save without collectives has a `__<rank>.metadata` for each rank instead, and replicas repeat.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, Shape
from tensorsmith.base.units import GIB, MIB
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType, opaque
from tensorsmith.errors import FormatError
from tensorsmith.formats.base import Input, bytes_of, parsing
from tensorsmith.formats.pytorch import is_dcp_file, portable
from tensorsmith.formats.pytorch.containers import load_stream, load_zip, pickle_member
from tensorsmith.formats.pytorch.embedded import Embedder
from tensorsmith.formats.pytorch.flatten import flatten
from tensorsmith.formats.pytorch.graph import fields
from tensorsmith.formats.pytorch.handlers import rebuilder_for
from tensorsmith.formats.pytorch.storages import dtype_in_properties
from tensorsmith.formats.sharded import dcp_index, megatron
from tensorsmith.formats.sharded.chunks import Chunk, DataFile, Item
from tensorsmith.formats.sharded.cover import assembled, broken, dtype_problem, refused
from tensorsmith.formats.sharded.dcp_index import Box
from tensorsmith.formats.sharded.files import Loader, attributes, class_name, missing_ranks, model_folder, unsupported
from tensorsmith.formats.unlisted import Unlisted
from tensorsmith.sources.mosaic import Piece
from tensorsmith.sources.view import View
from tensorsmith.storage.archive import Archive

_INDEX = ".metadata"
_RANK_INDEX = re.compile(r"__(\d{1,6})\.metadata")
_DATA = re.compile(r"__(\d{1,6})_\d+\.distcp")
_LARGEST_PICKLE = 1 * MIB  # of a value that is not a tensor, all of which are parsed on opening
_DATA_FOR_EACH_LIMIT = 4 * GIB
_STEPS_OF_A_CHUNK = 16  # charged apart from parsing, since any number of tensors can share one list of them
_row_major = lru_cache(maxsize=1024)(Layout.row_major)  # so that chunks of one extent share their Layout


@dataclass
class _Entry:
    dtype: DType
    shape: Shape
    chunks: dict[Box, Chunk] = field(default_factory=dict)
    problem: str | None = None
    real_shape: Shape | None = None  # if Megatron stored it flattened


def sniff(source: Input) -> bool:
    if not source.is_folder:
        return is_dcp_file(source)
    if any(_DATA.fullmatch(name) or _RANK_INDEX.fullmatch(name) for name in source.names):
        return True
    return (_INDEX in source.names and is_dcp_file(source.child(_INDEX))) or megatron.has_common_file(source)


def read(source: Input) -> Checkpoint:
    folder = source if source.is_folder else Input(source.path.parent, source.scope)
    if source.path.suffix == ".distcp" and not source.is_folder:
        raise source.error("this file has only one rank's pieces of a distributed checkpoint. Open its folder.")
    indexes, missing = _indexes(source, folder)
    reader = _Reader(folder)
    for name in indexes:
        with parsing(folder.path / name):
            reader.add(folder.child(name))
    if megatron.has_common_file(folder):
        reader.add_common_file()
    if missing:
        why_short = missing_ranks(missing)
    elif _RANK_INDEX.fullmatch(indexes[0]):
        why_short = f"rank {len(indexes)} or a later one seems to be missing"
    else:
        why_short = "a piece is missing from the metadata"
    loaded = _Values(reader.items)
    values = flatten(loaded.values, rebuilder_for(str(folder.path)))
    tensors = [(name, _tensor(entry, why_short)) for name, entry in reader.entries.items()]
    tensors += values.named_tensors()
    notes = [*values.notes, *loaded.notes]
    if missing:
        notes.append(f"whatever only a missing rank has: {why_short}")
    return source.checkpoint(
        tensors,
        portable(values.metadata),
        "dcp",
        framework="pt",
        folder=model_folder(folder),
        shards=tuple(folder.path / name for name in (*indexes, *reader.files)),
        metadata_in_tree=True,
        foreign_classes=tuple(sorted({*reader.loader.foreign_classes, *loaded.loader.foreign_classes})),
        nested=partial(_nested, folder, reader.paths, reader.items),
        notes=tuple(notes),
        notes_on_values=values.notes_on_values,
    )


def _nested(folder: Input, paths: Mapping[str, Sequence[str | int]], items: Mapping[str, Item | str]) -> object:
    from tensorsmith.formats.pytorch.nested import tree_of
    from tensorsmith.formats.sharded.dcp_tree import tree_from

    with parsing(folder.path):
        values, rebuilder = _Values(items).values, rebuilder_for(str(folder.path))
        present = {name: path for name, path in paths.items() if name in values or name not in items}
        present |= {name: (name,) for name in values if name not in present}
        trees = tree_of(values, rebuilder, Embedder(rebuilder, folder.scope))
        return tree_from(present, trees, limits.Budget(limits.STEPS, folder.path))


def _indexes(source: Input, folder: Input) -> tuple[list[str], dict[int, str]]:
    """The metadata files to read, and those of ranks that evidently took part but have none."""
    if not source.is_folder and not _RANK_INDEX.fullmatch(source.path.name):
        return [source.path.name], {}
    if source.is_folder and _INDEX in folder.names:
        return [_INDEX], {}
    found = {int(match[1]): name for name in folder.names if (match := _RANK_INDEX.fullmatch(name))}
    if not found:
        if megatron.has_common_file(folder):
            megatron.refuse_other_backends(folder)
        raise folder.error(
            "the folder is a distributed checkpoint, but its .metadata is missing. Either the save didn't finish, "
            "or that hidden file wasn't copied."
        )
    ranks_with_data = [int(match[1]) for match in map(_DATA.fullmatch, folder.names) if match]
    last = max([*found, *ranks_with_data])
    missing = {rank: f"__{rank}.metadata" for rank in range(last + 1) if rank not in found}
    return [found[rank] for rank in sorted(found)], missing


def _tensor(entry: _Entry, why_short: str) -> Tensor:
    if entry.problem:
        return broken(entry.dtype, entry.real_shape or entry.shape, entry.problem)
    if problem := dtype_problem(entry.dtype):
        return refused(entry.dtype, entry.shape, problem)
    pieces = [Piece(box.corner, View(chunk, _row_major(box.extent))) for box, chunk in entry.chunks.items()]
    if entry.real_shape is not None:
        return megatron.unflattened(entry.dtype, entry.real_shape, entry.shape, pieces, why_short)
    return assembled(entry.dtype, entry.shape, pieces, why_short)


class _Reader:
    def __init__(self, folder: Input) -> None:
        self._folder = folder
        self.loader = Loader()
        self.files: dict[str, DataFile | None] = {}
        self.entries: dict[str, _Entry] = {}
        self.items: dict[str, Item | str] = {}  # of the values that aren't tensors
        self.paths: dict[str, Sequence[str | int]] = {}  # of both, in the object that was saved
        # The index has an entry for each tensor on each rank, so a real one passes any limit that is fixed.
        data = filter(None, (self._file(name) for name in folder.names if _DATA.fullmatch(name)))
        self._scale = 1 + sum(file.storage.size for file in data) // _DATA_FOR_EACH_LIMIT

    def add(self, index: Input) -> None:
        steps = limits.Budget(limits.STEPS, index.path, self._scale)
        pickle = load_stream(index.storage, steps, shortcuts=dcp_index.index_shortcuts()).pickle
        root = attributes(self.loader.root(pickle))
        places = dcp_index.entries_by_name(root["storage_data"])
        chunk_steps = limits.Budget(limits.STEPS, index.path, self._scale)
        paths, real_shapes = fields(root.get("planner_data")) or {}, megatron.real_shapes(root)
        for name, entry in attributes(root["state_dict_metadata"]).items():
            self.paths.setdefault(name, paths.get(name) or (name,))
            own_places = places.get(name, {})
            if class_name(entry) != "BytesStorageMetadata":
                self._add_tensor(name, attributes(entry), own_places, chunk_steps)
                self.entries[name].real_shape = real_shapes.get(name)
            elif name not in self.items:
                self.items[name] = self._item(own_places.get(None))

    def add_common_file(self) -> None:
        if file := self._file(megatron.COMMON_FILE):
            self.items[megatron.COMMON_FILE] = Item(file, 0, file.storage.size)

    def _file(self, name: str) -> DataFile | None:
        if name not in self.files:
            child = self._folder.child(name)
            self.files[name] = DataFile(child) if child.exists else None
        return self.files[name]

    def _item(self, described: Any) -> Item | str:
        """The range, or why it can't be read."""
        if described is None:
            return "the metadata doesn't say where its data is"
        if transforms := dcp_index.transforms_of(described):
            raise unsupported(
                self._folder,
                f"the data is encoded with {', '.join(transforms)}, which tensorsmith doesn't read. "
                f"Save the checkpoint without that extension.",
            )
        place = dcp_index.place_of(described)
        name, offset, length = place.file, place.offset, place.length
        if (file := self._file(name)) is None:
            match = _DATA.fullmatch(name)
            return missing_ranks({int(match[1]): name}) if match else f"the file {name!r} is missing"
        if offset + length > file.storage.size:
            return (
                f"{name} is truncated: the data should end at byte {offset + length:,}, "
                f"but there are {file.storage.size:,}. Copy that file again"
            )
        return Item(file, offset, length)

    def _add_tensor(
        self, name: str, described: dict[str, Any], places: dict[Shape | None, Any], steps: limits.Budget
    ) -> None:
        dtype = dtype_in_properties(described["properties"])
        shape = dcp_index.shape_of(described["size"])
        entry = self.entries.setdefault(name, _Entry(dtype, shape))
        if (entry.dtype, entry.shape) != (dtype, shape):
            entry.problem = f"the ranks disagree on it: {entry.dtype} {entry.shape} and {dtype} {shape}"
        is_merged = not dtype_problem(dtype)
        for box in map(dcp_index.box_of, described["chunks"]):
            steps.spend(_STEPS_OF_A_CHUNK)
            if 0 in box.extent or box in entry.chunks:
                continue
            item = self._item(places.get(box.corner))
            if isinstance(item, str):
                entry.problem = entry.problem or item
            elif is_merged:
                entry.chunks[box] = Chunk(item, name, dtype, box.corner, box.extent)


class _Values:
    """What isn't a tensor, parsed. It is read again for the nested object rather than kept."""

    def __init__(self, items: Mapping[str, Item | str]) -> None:
        self.loader = Loader()
        self.values: dict[str, Any] = {}
        self.notes: list[str] = []
        for name, item in items.items():
            self._add(name, item)
        for name in (megatron.COMMON_FILE, megatron.COMMON_KEY):
            entries = megatron.common_entries(name, self.values.get(name))
            if entries and entries.keys().isdisjoint(self.values):
                del self.values[name]
                self.values |= entries

    def _leave_out(self, name: str, item: Item, cause: str) -> None:
        self.notes.append(Unlisted.of(f"the value {name!r}, which is {cause}", {name: bytes_of(item.storage)}))

    def _add(self, name: str, item: Item | str) -> None:
        if isinstance(item, str):
            self.values[name] = broken(opaque("unknown"), (), item)
            return
        if not item.is_archive:
            self._leave_out(name, item, "not a PyTorch archive")
            return
        try:
            with parsing(item.storage.path):
                archive = Archive(item.storage)
                if (member := pickle_member(archive)) and archive.open(member).size > _LARGEST_PICKLE:
                    self._leave_out(name, item, "too large")
                else:
                    self.values[name] = self.loader.root(load_zip(archive).pickle)
        except FormatError as error:
            self.values[name] = broken(opaque("unknown"), (), str(error).removesuffix("."))
