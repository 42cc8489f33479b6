"""GGUF: a magic, a version, two counts, typed metadata, tensor descriptions, and then aligned data.

A description gives the innermost dimension first, so shapes are reversed. We read versions 2 and 3
in either byte order, and write version 3, little-endian. This is only the container: the names,
architecture and tokenizer that llama.cpp needs come from transforms/targets.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, Shape, as_shape
from tensorsmith.base.units import batches
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, opaque
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import FilePlan, Input, require_dtypes, stored_tensor
from tensorsmith.formats.gguf import comfy, split
from tensorsmith.formats.gguf.keys import ARCHITECTURE, FILE_TYPE, NO_ARCHITECTURE, QUANTIZATION_VERSION, TYPE
from tensorsmith.formats.gguf.values import Cursor, Value, string, utf8
from tensorsmith.sources.source import Absent, Broken

_TYPES = {
    0: "float32", 1: "float16", 2: "q4_0", 3: "q4_1", 6: "q5_0", 7: "q5_1", 8: "q8_0", 10: "q2_k", 11: "q3_k",
    12: "q4_k", 13: "q5_k", 14: "q6_k", 15: "q8_k", 16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs", 19: "iq1_s",
    20: "iq4_nl", 21: "iq3_s", 22: "iq2_s", 23: "iq4_xs", 24: "int8", 25: "int16", 26: "int32", 27: "int64",
    28: "float64", 29: "iq1_m", 30: "bfloat16", 34: "tq1_0", 35: "tq2_0", 39: "mxfp4", 40: "nvfp4", 41: "q1_0",
}  # fmt: skip
_TYPE_NUMBERS = {name: number for number, name in _TYPES.items()}
_ALIGNMENT, _DEFAULT_ALIGNMENT = "general.alignment", 32
_MOST_AXES, _LONGEST_NAME = 4, 63  # ggml's limits


class _File(NamedTuple):
    tensors: list[tuple[str, Tensor]]
    metadata: dict[str, Value]


def sniff(source: Input) -> bool:
    return source.head.startswith(b"GGUF")


def read(source: Input) -> Checkpoint:
    first = _read_file(source)
    count = int(first.metadata.get(split.COUNT, 1))
    parts = _parts(source, count) if count > 1 else [source]
    files = [first if part.path == source.path else _read_file(part) for part in parts]
    tensors = [entry for file in files for entry in file.tensors]
    if count > 1 and int(first.metadata.get(split.TENSOR_COUNT, len(tensors))) != len(tensors):
        raise source.error(f"its parts hold {len(tensors):,} tensors, not {first.metadata[split.TENSOR_COUNT]}")
    entries = (entry for file in files for entry in file.metadata.items())
    metadata = {key: value for key, value in entries if not key.startswith(split.PREFIX)}
    checkpoint = source.checkpoint(tensors, metadata, "gguf", shards=tuple(part.path for part in parts))
    return comfy.with_real_shapes(checkpoint)


def _parts(source: Input, count: int) -> list[Input]:
    name = split.NAME.fullmatch(source.path.name)
    if name is None:
        raise source.error(f"this is one of {count} parts, but its name doesn't end like -00001-of-{count:05}.gguf")
    parts = [source.child(f"{name[1]}-{number:05}-of-{name[2]}") for number in range(1, min(count, 99999) + 1)]
    for part in parts:
        if not part.exists:
            raise source.error(f"the part {part.path.name} is missing")
    return parts


def _alignment(value: str | None) -> int:
    alignment = int(value or _DEFAULT_ALIGNMENT)
    if alignment.bit_count() != 1 or not 0 < alignment < 2**31:
        raise ArgumentError(f"{_ALIGNMENT} must be a power of two, not {alignment}")
    return alignment


def _read_description(cursor: Cursor) -> tuple[str, Shape, int, int]:
    """A tensor's name, shape, type number, and offset in the data."""
    name, rank = cursor.text(), cursor.integer("I")
    shape = as_shape(cursor.numbers("Q", rank)[::-1])
    return name, shape, cursor.integer("I"), cursor.integer("Q")


def _read_file(source: Input) -> _File:
    if not sniff(source):
        raise source.error("this part is not a GGUF file")
    cursor = Cursor(source.storage, ">" if source.head[4:6] == b"\0\0" else "<", 4)
    if (version := cursor.integer("I")) not in (2, 3):
        raise source.error(f"this is GGUF version {version}, and only versions 2 and 3 are read")
    tensor_count, value_count = cursor.numbers("Q", 2)
    limits.ENTRIES.check(tensor_count + value_count, source.path)
    metadata = {cursor.text(): Value.read(cursor, cursor.integer("I")) for _ in range(value_count)}
    described = [_read_description(cursor) for _ in range(tensor_count)]
    data_start = _padded(cursor.position, _alignment(metadata.get(_ALIGNMENT)))
    tensors = []
    for name, shape, number, offset in described:
        dtype = DTYPES[_TYPES[number]] if number in _TYPES else opaque(f"ggml type {number}")
        if dtype.kind == "opaque" or (dtype.kind == "quantized" and cursor.order == ">"):
            tensor = Tensor(Absent(dtype, f"tensorsmith can't read {dtype} from this file"), Layout.row_major(shape))
        elif (shape or (1,))[-1] % dtype.block_size:
            tensor = Tensor(Broken(dtype, f"its rows end inside a block of {dtype}"), Layout.row_major(shape))
        else:
            start = 0 if 0 in shape else data_start + offset
            tensor = stored_tensor(source.storage, start, dtype, shape, big_endian=cursor.order == ">")
        tensors.append((name, tensor))
    return _File(tensors, metadata)


def _typed(key: str, text: str, architecture: str) -> Value:
    """Text from another format regains the type that llama.cpp reads its key in."""
    from tensorsmith.formats.gguf import entries

    if isinstance(text, Value):
        return text
    try:
        return entries.typed(key, text, architecture)
    except ArgumentError as error:
        if architecture == NO_ARCHITECTURE:  # so llama.cpp won't read it, and the key is another program's
            return entries.typed(key, text, architecture, "string")
        remedy = "Replace it with --metadata, or use --drop-metadata"
        raise ArgumentError(f"the source's metadata {key!r} can't be written: {error}. {remedy}.") from None


def _metadata(checkpoint: Checkpoint, alignment: int) -> tuple[dict[str, Value], list[str]]:
    """The values to write, and notes on those that had to go."""
    # A GGUF file without an architecture stays so: ComfyUI loads that, and refuses one that it doesn't know.
    metadata = {} if checkpoint.format == "gguf" else {ARCHITECTURE: NO_ARCHITECTURE}
    metadata |= checkpoint.metadata
    if _ALIGNMENT in metadata:
        metadata[_ALIGNMENT] = Value.of("uint32", alignment)
    if any(tensor.dtype.kind == "quantized" for tensor in checkpoint.values()):
        metadata.setdefault(QUANTIZATION_VERSION, Value.of("uint32", 2))
    notes = []
    if _has_stale_file_type(checkpoint):
        del metadata[FILE_TYPE]
        notes.append(f"the metadata {FILE_TYPE!r}, which described the old dtypes")
    architecture = metadata.get(ARCHITECTURE, NO_ARCHITECTURE)
    values = {key: _typed(key, text, architecture) for key, text in metadata.items()}
    values, shape_notes = comfy.with_shape_keys(checkpoint, values)
    return values, notes + shape_notes


def _has_stale_file_type(checkpoint: Checkpoint) -> bool:
    value = checkpoint.metadata.get(FILE_TYPE)
    if value is None or (isinstance(value, Value) and value.is_new):
        return False
    return any(tensor.source.inputs for tensor in checkpoint.values())


def _description(checkpoint: Checkpoint, name: str, offset: int) -> bytes:
    tensor, encoded = checkpoint[name], utf8(name)
    shape = comfy.stored_shape(checkpoint, tensor)
    is_for_comfy = comfy.is_model(checkpoint)  # which reads the file in Python, without ggml's limits
    longest = comfy.LONGEST_NAME if is_for_comfy else _LONGEST_NAME
    if len(encoded) > longest or b"\0" in encoded:
        raise ArgumentError(f"a GGUF name has at most {longest} bytes and no NUL, unlike {name!r}. Use --rename.")
    if (len(shape) > _MOST_AXES and not is_for_comfy) or (shape or (1,))[-1] % tensor.dtype.block_size:
        raise ArgumentError(
            f"GGUF holds up to {_MOST_AXES} axes, with rows of whole blocks, "
            f"and {name!r} is {tensor.dtype} {list(tensor.shape)}"
        )
    fields = (len(shape), *shape[::-1], _TYPE_NUMBERS[tensor.dtype.name], offset)
    return string(encoded) + struct.pack(f"<I{len(shape)}QIQ", *fields)


def _header(checkpoint: Checkpoint) -> tuple[dict[str, Value], list[str]]:
    """As `_metadata`, for a checkpoint that GGUF can hold."""
    require_dtypes(checkpoint, "GGUF", _TYPE_NUMBERS)
    given = checkpoint.metadata.get(_ALIGNMENT)
    if given is not None and not given.isdecimal():
        raise ArgumentError(f"{_ALIGNMENT} must be a number, not {given!r}")
    return _metadata(checkpoint, _alignment(given))


def _padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def _plan_file(checkpoint: Checkpoint, names: Sequence[str], metadata: Mapping[str, Value]) -> FilePlan:
    alignment = _alignment(metadata.get(_ALIGNMENT))
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(names), len(metadata))]
    parts += [string(utf8(key)) + value.encoded() for key, value in metadata.items()]
    offsets, size = [], 0
    for name in names:
        parts.append(_description(checkpoint, name, size))
        offsets.append(size)
        size += _padded(checkpoint[name].nbytes, alignment)
    header = b"".join(parts)
    start = _padded(len(header), alignment)
    payloads = [(start + offset, checkpoint[name]) for offset, name in zip(offsets, names, strict=True)]
    return FilePlan(start + size, [(0, header)], payloads)


def plan(checkpoint: Checkpoint) -> FilePlan:
    metadata, notes = _header(checkpoint)
    return _plan_file(checkpoint, list(checkpoint), metadata)._replace(notes=notes)


def _reader_without_parts(checkpoint: Checkpoint) -> str | None:
    if checkpoint.metadata.get(TYPE) in ("adapter", "imatrix", "mmproj"):
        return f"llama.cpp loads an {checkpoint.metadata[TYPE]}"
    return "ComfyUI loads a model" if comfy.is_model(checkpoint) else None


def plan_parts(checkpoint: Checkpoint, most_bytes: int) -> list[FilePlan]:
    """Files with at most so much tensor data, unless one tensor has more. The first has the notes."""
    metadata, notes = _header(checkpoint)
    alignment = _alignment(metadata.get(_ALIGNMENT))
    sizes = ((name, _padded(tensor.nbytes, alignment)) for name, tensor in checkpoint.items())
    groups = list(batches(sizes, most_bytes))
    reader = _reader_without_parts(checkpoint) if len(groups) > 1 else None
    if reader:
        notes.append(f"the splitting, since {reader} from a single file only")
    if reader or len(groups) == 1:
        return [_plan_file(checkpoint, list(checkpoint), metadata)._replace(notes=notes)]
    repeated = {_ALIGNMENT: metadata[_ALIGNMENT]} if _ALIGNMENT in metadata else {}
    files = []
    for number, names in enumerate(groups):
        own = (repeated if number else metadata) | split.keys(number, len(groups), len(checkpoint))
        files.append(_plan_file(checkpoint, names, own))
    return [files[0]._replace(notes=notes), *files[1:]]
