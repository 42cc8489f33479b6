"""What a format module is given, and what it gives back.

A module has `sniff(Input) -> bool` and `read(Input) -> Checkpoint`. One that can write also has
`plan(Checkpoint) -> FilePlan`, which refuses whatever the format can't hold, and perhaps
`plan_big_endian` with the same form.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, ShapeLike, as_shape
from tensorsmith.base.scope import Scope
from tensorsmith.base.units import MIB
from tensorsmith.core.checkpoint import Checkpoint, Origin
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError, FormatError, MemoryLimitError, TensorsmithError, some_of
from tensorsmith.sources.source import Broken
from tensorsmith.sources.stored import Stored
from tensorsmith.storage import system
from tensorsmith.storage.base import File, Storage
from tensorsmith.storage.places import MemberUse, Place, names_in, open_file

if TYPE_CHECKING:
    from tensorsmith.storage.archive import Archive

_HEAD_BYTES = 1024
_LARGE_JSON_BYTES = 4 * MIB


class Input:
    """A file or a folder that is being opened. Files opened through it close with the checkpoint."""

    def __init__(self, path: Place, scope: Scope) -> None:
        self.path = path
        self.scope = scope
        self.reader: Any = None  # the module of its format, once that is identified
        self._has_folder = True

    @classmethod
    def of(cls, storage: Storage, scope: Scope) -> Input:
        """For bytes that are no file of their own: part of one, or in memory. They can't refer to other files."""
        source = cls(Path(storage.path), scope)
        source.is_folder, source.storage, source._has_folder = False, storage, False
        return source

    def with_content(self, storage: Storage) -> Input:
        """The same place, read as a file of these bytes, such as those that it decompresses to."""
        source = Input(self.path, self.scope)
        source.is_folder, source.storage, source._has_folder = False, storage, self._has_folder
        return source

    @cached_property
    def is_folder(self) -> bool:
        with system.explaining("read", self.path):
            return self.path.is_dir()

    @property
    def exists(self) -> bool:
        with system.explaining("read", self.path):
            return self.path.exists()

    @cached_property
    def _folder(self) -> Place:
        """Itself, or what it is in. A web server may not show that a folder is one, so only a file is looked beside."""
        with system.explaining("read", self.path):
            return self.path.parent if not self.is_folder and self.path.is_file() else self.path

    @cached_property
    def names(self) -> list[str]:
        """What a folder holds, sorted. Empty for a file."""
        with system.explaining("read", self.path):
            return names_in(self.path) if self.is_folder else []

    @cached_property
    def storage(self) -> Storage:
        storage = open_file(self.path)
        self.scope.attach(storage if isinstance(storage, File) else MemberUse(self.path))
        return storage

    @cached_property
    def head(self) -> bytes:
        """The first kilobyte of a file. Empty for a folder."""
        return b"" if self.is_folder else self.storage.read(0, min(_HEAD_BYTES, self.storage.size))

    @cached_property
    def archive(self) -> Archive | None:
        """The file as a zip archive, if it starts like one."""
        if not self.head.startswith(b"PK\x03\x04"):
            return None
        from tensorsmith.storage.archive import Archive

        return Archive(self.storage)

    def child(self, name: str) -> Input:
        """What `name` means in this folder, or beside this file.

        A name that comes from a file may not lead out of the folder. Symbolic links are followed:
        they are the user's own, and the Hugging Face cache is made of them.
        """
        relative = PureWindowsPath(name)  # which knows both kinds of separator
        if not self._has_folder or not relative.parts or relative.anchor or ".." in relative.parts or "\0" in name:
            raise self.error(f"it refers to {name!r}, which is not a file inside the model's folder")
        return Input(self._folder.joinpath(*relative.parts), self.scope)

    def json(self) -> Any:
        return read_json(self.storage)

    def error(self, cause: str) -> FormatError:
        return FormatError(f"{self.path}: {cause}")

    def checkpoint(
        self, tensors: Iterable[tuple[str, Tensor]], metadata: Mapping[str, str], format: str, **origin: Any
    ) -> Checkpoint:
        """`origin` takes the other fields of Origin."""
        return Checkpoint(tensors, metadata, Origin(format, self.path, **origin), self.scope)


class Payloads(Sequence[tuple[int, Tensor]]):
    """Offsets and their tensors as two columns, which take a sixth of the memory of pairs."""

    def __init__(self, offsets: Sequence[int], tensors: Sequence[Tensor]) -> None:
        self._offsets, self._tensors = offsets, tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, number: int) -> tuple[int, Tensor]:  # type: ignore[override]  # nothing slices it
        return self._offsets[number], self._tensors[number]

    def __iter__(self) -> Iterator[tuple[int, Tensor]]:
        return zip(self._offsets, self._tensors, strict=True)


class FilePlan(NamedTuple):
    """A file whose every byte has a place before any tensor is read. Bytes not covered are zero."""

    size: int
    literals: Sequence[tuple[int, bytes]]  # (offset, bytes)
    payloads: Sequence[tuple[int, Tensor]]  # (offset, tensor), written row-major and little-endian
    notes: Sequence[str] = ()  # what the format has no place for, each as it follows "left out"
    # More literals, made from the CRC-32 of each payload once those are written.
    seal: Callable[[Sequence[int]], Iterable[tuple[int, bytes]]] | None = None

    @property
    def payload_bytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self.payloads)


@contextmanager
def parsing(where: object) -> Iterator[None]:
    """Report a file whose structure isn't what its format prescribes, whichever step trips over it."""
    try:
        yield
    except ArgumentError as error:
        raise FormatError(f"{where}: the file is damaged: {error}") from error
    except TensorsmithError:
        raise
    except MemoryError as error:
        raise MemoryLimitError(f"{where}: there is not enough memory for the file's index") from error
    except (struct.error, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise FormatError(f"{where}: the file is damaged or malformed ({error!r:.200})") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        for key, value in pairs:
            if value != mapping[key]:
                raise ValueError(f"the name {key!r} appears twice, with different values")
    return mapping


def _outer_pairs(content: Any) -> int:
    """The number of pairs in a JSON object and in the objects directly inside it."""
    if not isinstance(content, dict):
        return 0
    return len(content) + sum([len(value) for value in content.values() if type(value) is dict])


def parse_json(text: str, where: object) -> Any:
    """The parser can't be stopped part-way, so the containers, strings and pairs are counted beforehand."""
    colons = text.count(":")
    if 2 * len(text) > limits.STEPS.value:  # or it can't have so many
        limits.STEPS.check(text.count("{") + text.count("[") + text.count('"') // 2 + 2 * colons, where)
    try:
        content = json.loads(text)
        if _outer_pairs(content) == colons:  # so no name was repeated. Looking for one takes twice as long
            return content
        del content
        return json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{where}: its JSON is damaged: {error}") from error


def read_json(storage: Storage) -> Any:
    """The bytes are freed before the text is parsed, since an index may have tens of megabytes."""
    limits.HEADER_BYTES.check(storage.size, storage.path)
    data = storage.read(0, storage.size)
    try:
        text = data.decode(json.detect_encoding(data), "surrogatepass")
    except UnicodeError as error:
        raise FormatError(f"{storage.path}: its JSON is damaged: {error}") from error
    del data
    if storage.size > _LARGE_JSON_BYTES:
        system.return_freed_memory()
    return parse_json(text, storage.path)


def json_text(value: object) -> str:
    """A JSON value as metadata."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_count(value: Any) -> int:
    """An offset or a size that a file gives, checked as the length of an axis is."""
    return as_shape((value,))[0]


def stored_tensor(
    storage: Storage,
    offset: int,
    dtype: DType,
    shape: ShapeLike,
    *,
    column_major: bool = False,
    big_endian: bool = False,
) -> Tensor:
    """A dense tensor at a byte offset. It is Broken if the file ends first."""
    layout = (Layout.column_major if column_major else Layout.row_major)(as_shape(shape))
    if layout.size % dtype.block_size:
        return Tensor(Broken(dtype, f"its shape {layout.shape} ends inside a block of {dtype}"), layout)
    end = offset + dtype.nbytes(layout.size)
    if end > storage.size:
        problem = (
            f"the file is truncated: the data should end at byte {end:,}, but there are {storage.size:,}. "
            f"If it was downloaded, fetch it again"
        )
        return Tensor(Broken(dtype, problem), layout)
    return Tensor(Stored(storage.window(offset, end - offset), dtype, big_endian=big_endian), layout)


def bytes_of(storage: Storage) -> Tensor:
    return Tensor(Stored(storage, DTYPES["uint8"]), Layout.row_major((storage.size,)))


def require_dtypes(checkpoint: Checkpoint, format: str, dtypes: Iterable[str]) -> None:
    """Refuse the tensors whose dtype a format lacks."""
    known = set(dtypes)
    if lacking := [name for name, tensor in checkpoint.items() if tensor.dtype.name not in known]:
        kinds = " or ".join(sorted({checkpoint[name].dtype.name for name in lacking}))
        first = checkpoint[lacking[0]]
        if first.source.part:
            advice = "Decode the quantised weights with --dequantize"
        else:
            remedies = {"float": ", or cast them with --dtype", "quantized": ", or decode them with --dequantize"}
            advice = f"Leave such tensors out with --exclude{remedies.get(first.dtype.kind, '')}"
        raise ArgumentError(f"{format} has no {kinds}, the dtype of {some_of(lacking)}. {advice}.")


def only_tensor(checkpoint: Checkpoint, format: str) -> Tensor:
    if len(checkpoint) != 1:
        raise ArgumentError(
            f"{format} holds exactly one tensor, and there are {len(checkpoint):,}: {some_of(list(checkpoint))}. "
            f"Choose one with --include."
        )
    return next(iter(checkpoint.values()))


def metadata_left_out(checkpoint: Checkpoint, format: str) -> list[str]:
    """The note for a format that has no place for metadata."""
    keys = [key for key in checkpoint.metadata if key != "format"]
    return [f"the metadata {some_of(keys)}, for which {format} has no place"] if keys else []
