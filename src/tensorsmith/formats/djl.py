"""DJL: an NDList, which is a count and that many array records; one bare record; and a model's `.params`.

The framing is big-endian and has no index, so we read each record's header and seek over its data.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.layout import MAX_RANK, Layout, Shape, as_shape
from tensorsmith.base.units import KIB
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, opaque
from tensorsmith.errors import ArgumentError, FormatError, UnknownFormatError, some_of
from tensorsmith.formats.base import FilePlan, Input, metadata_left_out, require_dtypes, stored_tensor
from tensorsmith.formats.unlisted import stray_bytes
from tensorsmith.sources.source import Absent, Broken

_RECORD = b"\0\4NDAR"
_MODEL = b"DJL@"
_MXNET = b"\x12\x01" + bytes(14)
_PARAMETER = b"\0P\1"
_ZIP = b"PK\3\4"
_LANDMARK = re.compile(b"|".join((_PARAMETER, _ZIP, _RECORD)))
_UNVERSIONED = (b"\0\5DENSE", b"\0\12ROW_SPARSE", b"\0\3CSR")  # how a record began before DJL 0.5
_SEARCH_BYTES = 8 * KIB
_LARGEST_ARRAY = 2**31 - 1
_LONGEST_TEXT = 2**16 - 1
_DTYPE_NAMES = {
    "BOOLEAN": "bool",
    **{f"{sign}INT{bits}": f"{sign.lower()}int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{name.upper(): name for name in ("float16", "bfloat16", "float32", "float64", "complex64")},
}
_SPELLINGS = {name: spelling for spelling, name in _DTYPE_NAMES.items()}


def _encode_text(text: str) -> bytes:
    """Java's modified UTF-8, which encodes UTF-16 units and has no zero byte."""
    units = "".join(chr(unit) for (unit,) in struct.iter_unpack(">H", text.encode("utf-16-be", "surrogatepass")))
    return units.encode("utf-8", "surrogatepass").replace(b"\0", b"\xc0\x80")


def _decode_text(data: bytes) -> str:
    units = data.replace(b"\xc0\x80", b"\0").decode("utf-8", "surrogatepass")
    return units.encode("utf-16-be", "surrogatepass").decode("utf-16-be", "surrogatepass")


class _Record(NamedTuple):
    name: str | None
    tensor: Tensor
    lost: tuple[str, ...] = ()  # what a Tensor has no place for


class _Reader:
    def __init__(self, source: Input, position: int) -> None:
        self.source = source
        self.position = position
        self.subject = "the header"
        self._file = source.storage.as_file()

    @property
    def remaining(self) -> int:
        return self.source.storage.size - self.position

    def damaged(self, cause: str) -> FormatError:
        return self.source.error(f"the file is damaged: {self.subject} {cause}. If it was downloaded, fetch it again.")

    def peek(self, size: int, ahead: int = 0) -> bytes:
        self._file.seek(self.position + ahead)
        return self._file.read(size)

    def skip(self, size: int) -> None:
        if size > self.remaining:
            raise self.source.error(
                f"the file is truncated: it ends inside {self.subject}. If it was downloaded, fetch it again."
            )
        self.position += size

    def take(self, size: int) -> bytes:
        data = self.peek(size)
        self.skip(size)
        return data

    def count(self) -> int:
        if (count := int.from_bytes(self.take(4), signed=True)) < 0:
            raise self.damaged("has a negative length")
        return count

    def entries(self) -> range:
        count = self.count()
        limits.ENTRIES.check(count, self.source.path)
        return range(count)

    def text(self) -> str:
        return _decode_text(self.take(int.from_bytes(self.take(2))))

    def shape(self) -> tuple[Shape, str]:
        """The lengths, and a letter for each axis."""
        if (rank := self.count()) > MAX_RANK:
            raise self.damaged(f"has {rank:,} axes")
        lengths = struct.unpack(f">{rank}q", self.take(8 * rank))
        if self.count() != rank:
            raise self.damaged("has a layout that doesn't match its shape")
        return lengths, self.take(2 * rank).decode("utf-16-be")

    def version(self) -> int:
        if self.take(len(_RECORD)) != _RECORD:
            raise self.damaged("doesn't start like an array")
        if (version := self.count()) not in (1, 2, 3):
            raise self.source.error(
                f"{self.subject} has version {version}, and only 1 to 3 are known. Have DJL encode the list as npz."
            )
        return version

    def record(self, version: int) -> _Record:
        name = self.text() if version > 1 and self.take(1) == b"\1" else None
        self.subject += f" ({name!r})" if name else ""
        sparse_format, spelling = self.text(), self.text()
        lengths, letters = self.shape()
        layout = Layout.row_major(as_shape(lengths))
        lost = ["the axis letters"] if letters.strip("?") else []
        lost += ["the sparse format"] if sparse_format != "DENSE" else []
        if spelling == "STRING":
            for _ in range(self.count()):
                self.skip(int.from_bytes(self.take(2)))
            return _Record(name, Tensor(Absent(opaque("string"), "it holds strings, not numbers"), layout))
        big_endian = version > 2 and self.take(1) == b">"
        size, start = self.count(), self.position
        self.skip(size)
        if spelling not in _DTYPE_NAMES:
            return _Record(name, Tensor(Absent(opaque(spelling), f"its dtype {spelling!r} is unknown"), layout))
        dtype = DTYPES[_DTYPE_NAMES[spelling]]
        if (needed := dtype.nbytes(layout.size)) > size:
            problem = f"its shape and dtype need {needed:,} bytes, but its record has {size:,}"
            return _Record(name, Tensor(Broken(dtype, problem), layout))
        lost += ["the bytes past the last element"] if size > needed else []
        return _Record(name, stored_tensor(self.source.storage, start, dtype, lengths, big_endian=big_endian), (*lost,))


def sniff(source: Input) -> bool:
    # A list that was cut short keeps a count above zero, so only a whole file of four zeros is the empty list.
    head = source.head
    return head.startswith((_RECORD, _MODEL, _MXNET)) or head.startswith(_RECORD, 4) or head == bytes(4)


def read(source: Input) -> Checkpoint:
    if source.head.startswith(_MXNET):
        raise UnknownFormatError(
            f"{source.path}: this is an MXNet .params file, which shares only its extension with DJL's, "
            "and is not read. Load it with mxnet.nd.load, and save the arrays with numpy.savez."
        )
    return _read_model(source) if source.head.startswith(_MODEL) else _read_list(source)


def _notes(records: dict[str, _Record]) -> list[str]:
    names_by_loss: dict[str, list[str]] = {}
    for name, record in records.items():
        for what in record.lost:
            names_by_loss.setdefault(what, []).append(name)
    return [f"{what} of {some_of(names)}" for what, names in names_by_loss.items()]


def _named(records: list[_Record]) -> dict[str, _Record]:
    """A name goes to the first array that bears it, as in DJL. Later ones get their position added."""
    given = {record.name for record in records}
    named: dict[str, _Record] = {}
    for position, record in enumerate(records):
        name = f"arr_{position}" if record.name is None else record.name
        while name in named or (name in given and name != record.name):
            name += f"#{position}"
        is_repeat = record.name not in (None, name)
        named[name] = record._replace(lost=(*record.lost, "the original, repeated name")) if is_repeat else record
    return named


def _read_list(source: Input) -> Checkpoint:
    reader, records = _Reader(source, 0), []
    is_bare_record = source.head.startswith(_RECORD)
    for position in range(1) if is_bare_record else reader.entries():
        reader.subject = f"array {position}"
        records.append(reader.record(reader.version()))
    if reader.peek(len(_RECORD)) == _RECORD:
        reader.subject = "the list"
        raise reader.damaged(f"has more arrays than the {len(records):,} that it declares")
    named = _named(records)
    trailing = stray_bytes(source.storage, reader.position, "after the last array")
    tensors = ((name, record.tensor) for name, record in named.items())
    return source.checkpoint(tensors, {}, "ndlist", notes=(*_notes(named), *trailing))


def _read_model(source: Input) -> Checkpoint:
    reader = _Reader(source, len(_MODEL))
    if (version := reader.count()) != 1:
        raise source.error(f"this DJL model has version {version}, and only 1 is known. Save its arrays as an NDList.")
    metadata = {"model.name": reader.text(), "model.dtype": reader.text()}
    for position in reader.entries():
        name, (lengths, _) = reader.text(), reader.shape()
        metadata[f"model.inputs.{name or position}"] = str(list(lengths))
    metadata |= {reader.text(): reader.text() for _ in reader.entries()}
    if not reader.remaining:
        raise reader.damaged("is followed by no model")
    named = dict(_parameters(reader))
    tensors = ((name, record.tensor) for name, record in named.items())
    return source.checkpoint(tensors, metadata, "ndlist", notes=tuple(_notes(named)))


def _landmarks(reader: _Reader) -> Iterator[bytes]:
    """Moves the reader past each in turn, from wherever the caller has left it."""
    while block := reader.peek(_SEARCH_BYTES):
        if match := _LANDMARK.search(block):
            reader.skip(match.end())
            yield match[0]
        else:
            reader.skip(max(1, len(block) - len(_RECORD)))  # one may lie across two blocks


def _parameters(reader: _Reader) -> Iterator[tuple[str, _Record]]:
    """Only the Java classes know the layout of the blocks around the parameters, so we search for those."""
    number = loose = 0
    for landmark in _landmarks(reader):
        if landmark == _ZIP:
            problem = "it is a TorchScript module inside a DJL model. Convert the .pt file that it came from"
            yield "torchscript", _Record(None, Tensor(Absent(opaque("module"), problem), Layout.row_major(())))
            continue
        if landmark == _RECORD:  # an array that a block wrote for itself
            reader.position -= len(_RECORD)
            reader.subject = f"array {loose}"
            yield f"arr_{loose}", reader.record(reader.version())
            loose += 1
            limits.ENTRIES.check(loose, reader.source.path)
            continue
        name_bytes = int.from_bytes(reader.peek(2))
        following = reader.peek(16, ahead=2 + name_bytes)
        if following.startswith((_RECORD, *_UNVERSIONED)):
            name = f"{number}.{reader.text()}"
            reader.subject = f"parameter {number}"
            yield name, reader.record(reader.version() if following.startswith(_RECORD) else 0)
            number += 1
            limits.ENTRIES.check(number, reader.source.path)


def _counted(data: bytes) -> bytes:
    return len(data).to_bytes(2) + data


def _name_field(name: str, position: int) -> bytes:
    if name == f"arr_{position}":
        return b"\0"
    encoded = _encode_text(name)
    if len(encoded) > _LONGEST_TEXT:
        raise ArgumentError(
            f"an NDList holds names of up to {_LONGEST_TEXT:,} bytes, and the one that starts with {name[:40]!r} "
            f"has {len(encoded):,}. Shorten it with --rename."
        )
    if _decode_text(encoded) != name:
        raise ArgumentError(f"Java would join the surrogates in the name {name!r}. Change it with --rename.")
    return b"\1" + _counted(encoded)


def _record_header(name: str, position: int, tensor: Tensor) -> bytes:
    rank = tensor.ndim
    return b"".join(
        (
            _RECORD + struct.pack(">i", 3) + _name_field(name, position),
            _counted(b"DENSE") + _counted(_SPELLINGS[tensor.dtype.name].encode()),
            struct.pack(f">i{rank}qi", rank, *tensor.shape, rank) + b"\0?" * rank,
            b"<" + struct.pack(">i", tensor.nbytes),
        )
    )


def plan(checkpoint: Checkpoint) -> FilePlan:
    require_dtypes(checkpoint, "ndlist", _SPELLINGS)
    if large := [name for name, tensor in checkpoint.items() if tensor.nbytes > _LARGEST_ARRAY]:
        raise ArgumentError(
            f"an NDList holds only arrays under 2 GiB, unlike {some_of(large)}. "
            f"Leave such tensors out with --exclude, or narrow them with --dtype."
        )
    literals, payloads, size = [(0, struct.pack(">i", len(checkpoint)))], [], 4
    for position, (name, tensor) in enumerate(checkpoint.items()):
        header = _record_header(name, position, tensor)
        literals.append((size, header))
        payloads.append((size + len(header), tensor))
        size += len(header) + tensor.nbytes
    return FilePlan(size, literals, payloads, metadata_left_out(checkpoint, "ndlist"))
