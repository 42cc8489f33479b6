"""Burnpack: a magic number, a version and a length, a CBOR index of that length, then the tensors' bytes.

Burn 0.19 packed the tensors tightly. Later releases align them, under the same version number, and so do we.
"""

from __future__ import annotations

import struct
from typing import Any

from tensorsmith.base import extras, limits
from tensorsmith.base.layout import as_shape
from tensorsmith.base.units import GIB, MIB
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.base import FilePlan, Input, require_dtypes
from tensorsmith.formats.burn.tensors import SPELLINGS, described
from tensorsmith.formats.unlisted import stray_bytes
from tensorsmith.sources.source import Broken
from tensorsmith.storage.base import Storage

_MAGIC = b"NRUB"
_VERSION = 1
_PREAMBLE = struct.Struct("<4sHI")
_ALIGNMENT = 256
_NOT_CONTAINERS = bytes(range(0x80))  # as the first byte of a CBOR value
# Burn's reader refuses more than these.
_MOST_TENSORS = 100_000
_LARGEST_INDEX = 100 * MIB
_LARGEST_TENSOR = 10 * GIB
_LARGEST_FILE = 100 * GIB


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def sniff(source: Input) -> bool:
    return source.head.startswith(_MAGIC)


def read(source: Input) -> Checkpoint:
    storage = source.storage
    _, version, length = _PREAMBLE.unpack(storage.read(0, _PREAMBLE.size))
    if version > _VERSION:
        raise source.error(f"it is burnpack version {version}, and only 1 is known. Have Burn save it as safetensors.")
    storage.require(_PREAMBLE.size, length)
    limits.HEADER_BYTES.check(length, source.path)
    index = _decode(storage.read(_PREAMBLE.size, length), source)
    entries = index["tensors"]
    limits.ENTRIES.check(len(entries), source.path)
    if not all(isinstance(name, str) for name in entries):
        raise source.error("the file is damaged: a tensor's name is not text. If it was downloaded, fetch it again.")
    # The index is sorted by name. The model's own order is that of the data.
    ranges = sorted((*_range(entry), name) for name, entry in entries.items())
    start = _data_start(storage, _PREAMBLE.size + length, ranges)

    tensors, reached, previous = {}, 0, ""
    for begin, end, name in ranges:
        tensor = described(storage, start + begin, end - begin, entries[name]["dtype"], entries[name]["shape"])
        if begin < min(reached, end):
            tensor = Tensor(Broken(tensor.dtype, f"its data overlaps that of {previous!r}"), tensor.layout)
        tensors[name] = tensor
        reached, previous = max((reached, previous), (end, name))
    with_ids = [name for name in tensors if entries[name].get("param_id") is not None]
    notes = [f"Burn's parameter ids of {some_of(with_ids)}"] if with_ids else []
    notes += stray_bytes(storage, start + reached, "after the last tensor")
    return source.checkpoint(tensors.items(), _metadata(index), "burnpack", notes=tuple(notes))


def _decode(data: bytes, source: Input) -> Any:
    cbor2 = extras.require("cbor2", "burn", f"{source.path}: reading burnpack")
    # The parser can't be stopped part-way. Any byte might start a container, and any three a string.
    limits.STEPS.check(len(data) // 3 + len(data.translate(None, _NOT_CONTAINERS)), source.path)
    try:
        return cbor2.loads(data, allow_duplicate_keys=False)
    except cbor2.CBORError as error:
        raise source.error(f"its index is damaged ({error}). If it was downloaded, fetch it again.") from error


def _range(entry: dict[str, Any]) -> tuple[int, int]:
    """Each offset is checked as the length of an axis would be."""
    begin, end = entry["data_offsets"]
    return as_shape([begin])[0], as_shape([end])[0]


def _data_start(storage: Storage, index_end: int, ranges: list[tuple[int, int, str]]) -> int:
    """Size alone would take an aligned file that lost a few bytes for a tight one, and shift every value."""
    aligned = _aligned(index_end)
    if storage.size > index_end + max((end for _, end, _ in ranges), default=0):
        return aligned
    padding = storage.read(index_end, min(aligned, storage.size) - index_end)
    return index_end if any(padding) or any(begin % _ALIGNMENT for begin, _, _ in ranges) else aligned


def _metadata(index: dict[str, Any]) -> dict[str, str]:
    metadata = dict(index.get("metadata", {}))
    for name, scalar in index.get("scalars", {}).items():
        (value,) = scalar.values()
        while name in metadata:
            name = "scalars." + name
        metadata[name] = str(value) if isinstance(value, int | float) else value
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise ValueError("its metadata is not all text and numbers")
    return metadata


def _require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        nearby = text[max(0, error.start - 30) : error.end + 30]
        raise ArgumentError(f"burnpack holds only valid Unicode, and this is not: {nearby!r}") from error


def _require_at_most(amount: int, most: int, counts: str) -> None:
    if amount > most:
        raise ArgumentError(
            f"Burn reads at most {most:,} {counts}, and there would be {amount:,}. "
            f"Write less to this file, with --include or --exclude."
        )


def plan(checkpoint: Checkpoint) -> FilePlan:
    require_dtypes(checkpoint, "burnpack", SPELLINGS)
    _require_at_most(len(checkpoint), _MOST_TENSORS, "tensors from a file")
    for text in (*checkpoint, *checkpoint.metadata, *checkpoint.metadata.values()):
        _require_unicode(text)
    entries, begins, size = {}, [], 0
    for name, tensor in checkpoint.items():
        _require_at_most(tensor.nbytes, _LARGEST_TENSOR, f"bytes of a tensor such as {name!r}")
        begin = _aligned(size)
        begins.append(begin)
        size = begin + tensor.nbytes
        entries[name] = {"dtype": SPELLINGS[tensor.dtype.name], "shape": tensor.shape, "data_offsets": (begin, size)}

    index: dict[str, object] = {"tensors": dict(sorted(entries.items()))}
    if checkpoint.metadata:
        index["metadata"] = dict(sorted(checkpoint.metadata.items()))
    encoded = extras.require("cbor2", "burn", "writing burnpack").dumps(index)
    _require_at_most(len(encoded), _LARGEST_INDEX, "bytes of names and metadata")
    start = _aligned(_PREAMBLE.size + len(encoded))
    _require_at_most(start + size, _LARGEST_FILE, "bytes from a file")
    payloads = [(start + begin, tensor) for begin, tensor in zip(begins, checkpoint.values(), strict=True)]
    return FilePlan(start + size, [(0, _PREAMBLE.pack(_MAGIC, _VERSION, len(encoded)) + encoded)], payloads)
