"""torch.distributed.checkpoint: `.metadata` lists each tensor's boxes, and where in a data file each lies.

A save without collectives has a `__<rank>.metadata` for each rank instead, and replicas repeat.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, Shape, as_shape
from tensorsmith.base.units import GIB, MIB
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType, opaque
from tensorsmith.errors import FormatError
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.pytorch import is_dcp_file, portable
from tensorsmith.formats.pytorch.containers import load_stream, load_zip, pickle_member
from tensorsmith.formats.pytorch.flatten import flatten
from tensorsmith.formats.pytorch.handlers import rebuilder_for
from tensorsmith.formats.pytorch.records import Blob
from tensorsmith.formats.pytorch.storages import torch_dtype
from tensorsmith.formats.sharded.chunks import Chunk, DataFile, Item
from tensorsmith.formats.sharded.cover import assembled, broken, dtype_problem, refused
from tensorsmith.formats.sharded.files import Loader, attributes, class_name, missing_ranks, model_folder, unsupported
from tensorsmith.sources.mosaic import Piece
from tensorsmith.storage.archive import Archive

_INDEX = ".metadata"
_RANK_INDEX = re.compile(r"__(\d{1,6})\.metadata")
_DATA = re.compile(r"__(\d{1,6})_\d+\.distcp")
_LARGEST_PICKLE = 1 * MIB  # of a value that is not a tensor, all of which are parsed on opening
_DATA_FOR_EACH_LIMIT = 4 * GIB


@dataclass
class _Entry:
    dtype: DType
    shape: Shape
    pieces: dict[tuple[Shape, Shape], Piece] = field(default_factory=dict)
    problem: str | None = None


def sniff(source: Input) -> bool:
    if not source.is_folder:
        return is_dcp_file(source)
    if any(_DATA.fullmatch(name) or _RANK_INDEX.fullmatch(name) for name in source.names):
        return True
    return _INDEX in source.names and is_dcp_file(source.child(_INDEX))


def read(source: Input) -> Checkpoint:
    folder = source if source.is_folder else Input(source.path.parent, source.scope)
    if source.path.suffix == ".distcp" and not source.is_folder:
        raise source.error("this file has only one rank's pieces of a distributed checkpoint. Open its folder.")
    indexes, missing = _indexes(source, folder)
    reader = _Reader(folder)
    for name in indexes:
        with parsing(folder.path / name):
            reader.add(folder.child(name))
    why_short = missing_ranks(missing) if missing else "a piece is missing from the metadata"
    if not missing and _RANK_INDEX.fullmatch(indexes[0]):
        why_short = f"rank {len(indexes)} or a later one seems to be missing"
    values = flatten(reader.values, rebuilder_for(str(folder.path)))
    return source.checkpoint(
        [*((name, _tensor(entry, why_short)) for name, entry in reader.entries.items()), *values.named_tensors()],
        portable(values.metadata),
        "dcp",
        framework="pt",
        folder=model_folder(folder),
        shards=tuple(folder.path / name for name in (*indexes, *reader.files)),
        metadata_in_tree=True,
        foreign_classes=reader.loader.foreign_classes,
        notes=(*values.notes, *reader.notes, *([f"whatever only a missing rank has: {why_short}"] if missing else [])),
    )


def _indexes(source: Input, folder: Input) -> tuple[list[str], dict[int, str]]:
    """The metadata files to read, and those of ranks that evidently took part but have none."""
    if not source.is_folder and not _RANK_INDEX.fullmatch(source.path.name):
        return [source.path.name], {}
    if source.is_folder and _INDEX in folder.names:
        return [_INDEX], {}
    found = {int(match[1]): name for name in folder.names if (match := _RANK_INDEX.fullmatch(name))}
    if not found:
        raise folder.error(
            "the folder has .distcp files, but its .metadata is missing. Either the save didn't finish, "
            "or that hidden file wasn't copied."
        )
    last = max([*found, *(int(match[1]) for name in folder.names if (match := _DATA.fullmatch(name)))])
    missing = {rank: f"__{rank}.metadata" for rank in range(last + 1) if rank not in found}
    return [found[rank] for rank in sorted(found)], missing


def _tensor(entry: _Entry, why_short: str) -> Tensor:
    if entry.problem:
        return broken(entry.dtype, entry.shape, entry.problem)
    if problem := dtype_problem(entry.dtype):
        return refused(entry.dtype, entry.shape, problem)
    return assembled(entry.dtype, entry.shape, list(entry.pieces.values()), why_short)


def _text(value: Any) -> str:
    return str(value.load() if isinstance(value, Blob) else value)


def _shape(value: Any) -> Shape:
    """From a torch.Size or a sequence. A Rebuilder would remember each of the very many."""
    return as_shape(value if isinstance(value, tuple | list) else value.arguments[0])


class _Reader:
    def __init__(self, folder: Input) -> None:
        self._folder = folder
        self.loader = Loader()
        self.files: dict[str, DataFile | None] = {}
        self.entries: dict[str, _Entry] = {}
        self.values: dict[str, Any] = {}
        self.notes: list[str] = []
        self._seen_values: set[str] = set()
        # The index has an entry for each tensor on each rank, so a real one passes any limit that is fixed.
        data = filter(None, (self._file(name) for name in folder.names if _DATA.fullmatch(name)))
        self._scale = 1 + sum(file.storage.size for file in data) // _DATA_FOR_EACH_LIMIT

    def add(self, index: Input) -> None:
        steps = limits.Budget(limits.STEPS, index.path, self._scale)
        root = attributes(self.loader.root(load_stream(index.storage, steps).pickle))
        places = {}
        for key, place in attributes(root["storage_data"]).items():
            corner = (key := attributes(key)).get("offset")
            places[_text(key["fqn"]), None if corner is None else _shape(corner)] = place
        for name, entry in attributes(root["state_dict_metadata"]).items():
            if class_name(entry) != "BytesStorageMetadata":
                self._add_tensor(name, attributes(entry), places)
            elif name not in self._seen_values:
                self._seen_values.add(name)
                self._add_value(name, self._item(places.get((name, None))))

    def _file(self, name: str) -> DataFile | None:
        if name not in self.files:
            child = self._folder.child(name)
            self.files[name] = DataFile(child) if child.exists else None
        return self.files[name]

    def _item(self, place: Any) -> Item | str:
        """The range, or why it can't be read."""
        if place is None:
            return "the metadata doesn't say where its data is"
        place = attributes(place)
        if transforms := place.get("transform_descriptors"):
            raise unsupported(
                self._folder,
                f"the data is encoded with {', '.join(transforms)}, which tensorsmith doesn't read. "
                f"Save the checkpoint without that extension.",
            )
        name = _text(place["relative_path"])
        if (file := self._file(name)) is None:
            match = _DATA.fullmatch(name)
            return missing_ranks({int(match[1]): name}) if match else f"the file {name!r} is missing"
        offset, length = as_shape((place["offset"],)) + as_shape((place["length"],))
        if offset + length > file.storage.size:
            return (
                f"{name} is truncated: the data should end at byte {offset + length:,}, "
                f"but there are {file.storage.size:,}. Copy that file again"
            )
        return Item(file, offset, length)

    def _add_tensor(self, name: str, described: dict[str, Any], places: dict[tuple[str, Shape | None], Any]) -> None:
        properties = described["properties"].state
        dtype = torch_dtype(properties["dtype"] if isinstance(properties, dict) else properties[0])
        shape = _shape(described["size"])
        entry = self.entries.setdefault(name, _Entry(dtype, shape))
        if (entry.dtype, entry.shape) != (dtype, shape):
            entry.problem = f"the ranks disagree on it: {entry.dtype} {entry.shape} and {dtype} {shape}"
        for chunk in map(attributes, described["chunks"]):
            corner, extent = box = _shape(chunk["offsets"]), _shape(chunk["sizes"])
            if 0 in extent or box in entry.pieces:
                continue
            item = self._item(places.get((name, corner)))
            if isinstance(item, str):
                entry.problem = entry.problem or item
            elif not dtype_problem(dtype):
                source = Chunk(item, name, dtype, corner, extent)
                entry.pieces[box] = Piece(corner, Tensor(source, Layout.row_major(extent)))

    def _add_value(self, name: str, item: Item | str) -> None:
        if isinstance(item, str):
            self.values[name] = broken(opaque("unknown"), (), item)
            return
        if not item.is_archive:
            self.notes.append(f"the value {name!r}, which is not a PyTorch archive")
            return
        try:
            with parsing(item.storage.path):
                archive = Archive(item.storage)
                if (member := pickle_member(archive)) and archive.open(member).size > _LARGEST_PICKLE:
                    self.notes.append(f"the value {name!r}, which is too large")
                else:
                    self.values[name] = self.loader.root(load_zip(archive).pickle)
        except FormatError as error:
            self.values[name] = broken(opaque("unknown"), (), str(error).removesuffix("."))
