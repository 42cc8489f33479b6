"""safetensors: a 64-bit length, a JSON header of that length, then the tensors' bytes.

Gaps, trailing bytes and unaligned data are accepted; overlapping tensors are not. We write the
header in the checkpoint's order and the data widest dtype first, which aligns every tensor
although the format allows no padding between them.
"""

from __future__ import annotations

import json
from itertools import pairwise
from typing import Any

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, as_shape
from tensorsmith.base.units import format_size
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, opaque
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import FilePlan, Input, json_text, parse_json, require_dtypes, stored_tensor
from tensorsmith.sources.source import Absent, Broken
from tensorsmith.storage.base import Storage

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
    source.storage.require(8, length)
    limits.HEADER_BYTES.check(length, source.path)
    header = parse_json(source.storage.read(8, length), source.path)
    limits.ENTRIES.check(len(header), source.path)
    metadata = {key: json_text(value) for key, value in (header.pop(_METADATA, None) or {}).items()}
    tensors = {name: _tensor(source.storage, 8 + length, entry) for name, entry in header.items()}
    ranges = sorted((*entry["data_offsets"], name) for name, entry in header.items() if tensors[name].size)
    for (_, end, first), (begin, _, second) in pairwise(ranges):
        if begin < end:
            overlap = Broken(tensors[second].dtype, f"its data overlaps that of {first!r}")
            tensors[second] = Tensor(overlap, tensors[second].layout)
    unused = source.storage.size - 8 - length - sum(end - begin for begin, end, _ in ranges)
    notes = (f"{format_size(unused)} of {source.path.name} that belongs to no tensor",) if unused > 0 else ()
    return source.checkpoint(tensors.items(), metadata, "safetensors", notes=notes)


def _tensor(storage: Storage, data_start: int, entry: dict[str, Any]) -> Tensor:
    begin, end = as_shape(entry["data_offsets"][:1]) + as_shape(entry["data_offsets"][1:])
    if entry["dtype"] not in _DTYPE_NAMES:
        unknown = Absent(opaque(str(entry["dtype"])), f"its dtype {entry['dtype']!r} is unknown")
        return Tensor(unknown, Layout.row_major(as_shape(entry["shape"])))
    tensor = stored_tensor(storage, data_start + begin, DTYPES[_DTYPE_NAMES[entry["dtype"]]], entry["shape"])
    if tensor.nbytes != end - begin:
        problem = f"its shape and dtype need {tensor.nbytes:,} bytes, but the header gives it {end - begin:,}"
        return Tensor(Broken(tensor.dtype, problem), tensor.layout)
    return tensor


def _metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """transformers reads `format` to tell which framework's conventions the tensors follow."""
    framework = checkpoint.origin.framework
    return {"format": framework, **checkpoint.metadata} if framework else checkpoint.metadata


def plan(checkpoint: Checkpoint) -> FilePlan:
    require_dtypes(checkpoint, "safetensors", _SPELLINGS)
    if _METADATA in checkpoint:
        raise ArgumentError(f"safetensors reserves the name {_METADATA!r}. Rename that tensor, or exclude it.")
    offsets, size = {}, 0
    for name, tensor in sorted(checkpoint.items(), key=lambda item: -int(item[1].dtype.itemsize)):
        offsets[name] = (size, size := size + tensor.nbytes)

    header: dict[str, object] = {_METADATA: metadata} if (metadata := _metadata(checkpoint)) else {}
    for name, tensor in checkpoint.items():
        header[name] = {
            "dtype": _SPELLINGS[tensor.dtype.name],
            "shape": tensor.shape,
            "data_offsets": offsets[name],
        }
    try:
        encoded = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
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
    payloads = [(start + offsets[name][0], tensor) for name, tensor in checkpoint.items()]
    return FilePlan(start + size, [(0, len(encoded).to_bytes(8, "little") + encoded)], payloads)
