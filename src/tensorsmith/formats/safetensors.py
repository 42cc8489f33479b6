"""safetensors: a 64-bit length, a JSON header of that length, then the tensors' bytes.

Gaps, trailing bytes and unaligned data are accepted; overlapping tensors are not. We write the
header in the checkpoint's order and the data widest dtype first, which aligns every tensor
although the format allows no padding between them.
"""

from __future__ import annotations

import json
from array import array
from collections.abc import Iterator
from itertools import pairwise
from operator import itemgetter, lt
from typing import Any

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, Shape, as_shape
from tensorsmith.base.units import format_size
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType, opaque
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import (
    FilePlan,
    Input,
    Payloads,
    as_count,
    json_text,
    read_json,
    require_dtypes,
    stored_tensor,
)
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.sources.stored import Stored
from tensorsmith.storage.base import Storage, Window

_DTYPE_NAMES = {
    "BOOL": "bool",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
    "C64": "complex64",
}
_SPELLINGS = {name: spelling for spelling, name in _DTYPE_NAMES.items()}
_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000  # the reference reader refuses more


def sniff(source: Input) -> bool:
    # No header comes near 4 GiB, and no other format has four zero bytes here before a brace.
    return source.head[4:8] == bytes(4) and source.head[8:].lstrip().startswith(b"{") and source.head[:4] != b"PK\3\4"


def read(source: Input) -> Checkpoint:
    length = int.from_bytes(source.head[:8], "little")
    header = read_json(source.storage.window(8, length))
    limits.ENTRIES.check(len(header), source.path)
    metadata = {key: json_text(value) for key, value in (header.pop(_METADATA, None) or {}).items()}
    tensors = _tensors(source.storage, 8 + length, header)
    ranges = [entry["data_offsets"] for entry in header.values()]
    begins, ends = sorted(map(itemgetter(0), ranges)), sorted(map(itemgetter(1), ranges))
    if any(map(lt, begins[1:], ends)):  # one begins before another has ended
        _break_overlapping(tensors, header)
    unused = source.storage.size - 8 - length - (sum(ends) - sum(begins))
    notes = (f"{format_size(unused)} of {source.path.name} that belongs to no tensor",) if unused > 0 else ()
    return source.checkpoint(tensors.items(), metadata, "safetensors", notes=notes)


def _tensors(storage: Storage, data_start: int, header: dict[str, Any]) -> dict[str, Tensor]:
    """A model has very many tensors and few forms, so only the first of each form is checked in full."""
    tensors: dict[str, Tensor] = {}
    forms: dict[tuple[Any, ...], tuple[DType, Layout, int]] = {}
    room = storage.size - data_start
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        key = end - begin, entry["dtype"], tuple(entry["shape"])
        form = forms.get(key)
        if form and type(begin) is int and begin >= 0 and end <= room:
            dtype, layout, nbytes = form
            tensors[name] = Tensor(Stored(Window(storage, data_start + begin, nbytes), dtype), layout, name)
            continue
        tensor = tensors[name] = _tensor(storage, data_start, entry)
        if not tensor.source.problem:
            forms[key] = tensor.dtype, tensor.layout, tensor.nbytes
    return tensors


def _tensor(storage: Storage, data_start: int, entry: dict[str, Any]) -> Tensor:
    begin, end = map(as_count, entry["data_offsets"])
    if entry["dtype"] not in _DTYPE_NAMES:
        unknown = Absent(opaque(str(entry["dtype"])), f"its dtype {entry['dtype']!r} is unknown")
        return Tensor(unknown, Layout.row_major(as_shape(entry["shape"])))
    tensor = stored_tensor(storage, data_start + begin, DTYPES[_DTYPE_NAMES[entry["dtype"]]], entry["shape"])
    if tensor.nbytes != end - begin:
        problem = f"its shape and dtype need {tensor.nbytes:,} bytes, but the header gives it {end - begin:,}"
        return Tensor(Broken(tensor.dtype, problem), tensor.layout)
    return tensor


def _break_overlapping(tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    ranges = sorted((*entry["data_offsets"], name) for name, entry in header.items() if tensors[name].size)
    for (_, end, first), (begin, _, second) in pairwise(ranges):
        if begin < end:
            overlap = Broken(tensors[second].dtype, f"its data overlaps that of {first!r}")
            tensors[second] = Tensor(overlap, tensors[second].layout)


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """transformers reads `format` to tell which framework's conventions the tensors follow."""
    framework = checkpoint.origin.framework
    return {"format": framework, **checkpoint.metadata} if framework else checkpoint.metadata


def _offsets(checkpoint: Checkpoint) -> tuple[list[int], int]:
    """Of each tensor in the data, and the size of the data."""
    tensors = list(checkpoint.values())
    widths = [tensor.source.dtype.block_bytes // tensor.source.dtype.block_size for tensor in tensors]
    offsets, size = [0] * len(tensors), 0
    for number in sorted(range(len(tensors)), key=widths.__getitem__, reverse=True):
        offsets[number] = size
        size += tensors[number].nbytes
    return offsets, size


def _header_entries(checkpoint: Checkpoint, offsets: list[int]) -> Iterator[str]:
    """As text, which takes a fraction of the time and memory of a dict for each tensor."""
    as_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
    if metadata := _metadata(checkpoint):
        yield f'"{_METADATA}":{as_json(metadata)}'
    forms: dict[tuple[str, Shape], tuple[str, int]] = {}
    for (name, tensor), begin in zip(checkpoint.items(), offsets, strict=True):
        key = dtype, shape = tensor.source.dtype.name, tensor.layout.shape
        if key not in forms:
            forms[key] = f'"dtype":"{_SPELLINGS[dtype]}","shape":{as_json(shape)}', tensor.nbytes
        form, nbytes = forms[key]
        yield f'{as_json(name)}:{{{form},"data_offsets":[{begin},{begin + nbytes}]}}'


def plan(checkpoint: Checkpoint) -> FilePlan:
    require_dtypes(checkpoint, "safetensors", _SPELLINGS)
    if _METADATA in checkpoint:
        raise ArgumentError(f"safetensors reserves the name {_METADATA!r}. Rename that tensor, or exclude it.")
    offsets, size = _offsets(checkpoint)
    try:
        encoded = ("{" + ",".join(_header_entries(checkpoint, offsets)) + "}").encode()
    except UnicodeEncodeError as error:
        nearby = error.object[max(0, error.start - 30) : error.end + 30]
        raise ArgumentError(f"safetensors holds only valid Unicode, and this is not: {nearby!r}") from error
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > _LARGEST_HEADER:
        raise ArgumentError(
            f"the safetensors header would take {len(encoded):,} bytes, and its readers refuse more than "
            f"{_LARGEST_HEADER:,}. Write a folder with a smaller --max-shard-size."
        )
    start = 8 + len(encoded)
    payloads = Payloads(array("Q", [start + offset for offset in offsets]), list(checkpoint.values()))
    return FilePlan(start + size, [(0, len(encoded).to_bytes(8, "little") + encoded)], payloads)
