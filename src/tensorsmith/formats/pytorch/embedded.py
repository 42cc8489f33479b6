"""Bytes values in a pickle, and the whole files that they may hold: another pickle, safetensors, an .npy."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from tensorsmith import formats
from tensorsmith.base import limits
from tensorsmith.base.scope import Scope
from tensorsmith.base.units import KIB
from tensorsmith.errors import FormatError, MissingExtraError
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.pytorch.appended import Objects
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.pytorch.records import Blob, Global, OldString
from tensorsmith.storage.base import InMemory, Storage

_NUMPY_FORMATS = ("npy", "npz")
_FORMATS = ("safetensors", "pytorch", "gguf", *_NUMPY_FORMATS, "hdf5", "onnx")
_SHORTEST_FILE = 32  # bytes, of one that has a tensor
_LONGEST_TEXT = 1 * KIB  # longer bytes may be an array in a text encoding
# Each file is read through all those around it, which may be compressed, so it counts for many levels.
_LEVELS_OF_A_FILE = 20
_STEPS_OF_SNIFFING = 100
_STEPS_OF_A_TENSOR = 30
_STEPS_OF_AN_ARRAY = 80  # whose header Python's parser reads
_STEPS_OF_A_FAILURE = 50_000  # in a reader that has limits of its own


def _is_text(data: bytes) -> bool:
    """The last character may be cut short."""
    text = data.decode(errors="replace")
    return "\ufffd" not in text[:-1] and not text.startswith("\ufffd") and "".join(text.split()).isprintable()


def _is_encoded(start: bytes) -> bool:
    """Whether a long string is bytes in disguise: base64, hex, or Latin-1 with control characters."""
    return bool(re.fullmatch(rb"[\w+/=-]{60}[\w+/=\n-]*", start) or re.search(rb"[\0-\x08]", start))


class Binary:
    """`value` is what the pickle has, and `storage` the same as bytes."""

    __slots__ = ("storage", "value")

    def __init__(self, value: Any, storage: Storage) -> None:
        self.value = value
        self.storage = storage

    @property
    def is_text(self) -> bool:
        return isinstance(self.value, bytes) and len(self.value) < _LONGEST_TEXT and _is_text(self.value)


def as_binary(value: bytes | Blob | OldString, path: str) -> Binary | None:
    """None for text. A long string, or one of Python 2, is told by its content."""
    if isinstance(value, bytes):
        return Binary(value, InMemory(path, value))
    if isinstance(value, Blob) and value.kind != "str":
        is_binary = value.kind == "bytes" or _is_encoded(value.storage.read(0, _LONGEST_TEXT))
        return Binary(value, value.storage) if is_binary else None
    storage = value.storage if isinstance(value, Blob) else InMemory(path, value.raw)
    return None if _is_text(storage.read(0, min(storage.size, _LONGEST_TEXT))) else Binary(value, storage)


class Embedded(NamedTuple):
    """A file in a bytes value. It `is_partial` if its reader passed over something."""

    content: Any
    binary: Binary
    is_partial: bool


class Embedder:
    """Opens the files inside one pickle, which share its limits."""

    def __init__(self, rebuilder: Rebuilder, scope: Scope) -> None:
        self.globals: set[Global] = set()
        self._rebuilder = rebuilder
        self._scope = scope
        self._opened: dict[Binary, Embedded | None] = {}
        self._outermost_bytes = self._all_bytes = 0

    def open(self, binary: Binary, files_around: int) -> Embedded | None:
        """None unless it is a sound file of a known format. Any bytes may start like one by chance."""
        if binary.storage.size < _SHORTEST_FILE:
            return None
        if binary not in self._opened:
            self._charge(binary.storage.size, files_around)
            try:
                with parsing(self._rebuilder.path):
                    self._opened[binary] = self._read(binary, files_around)
            except limits.LimitError:
                raise
            except (FormatError, MissingExtraError):
                self._opened[binary] = None
        return self._opened[binary]

    def _charge(self, size: int, files_around: int) -> None:
        self._rebuilder.steps.spend(_STEPS_OF_SNIFFING)
        self._outermost_bytes += 0 if files_around else size
        self._all_bytes += size
        limits.check_expansion(self._all_bytes, self._outermost_bytes, self._rebuilder.path)

    def _read(self, binary: Binary, files_around: int) -> Embedded | None:
        source = Input.of(binary.storage, self._scope)
        for format in formats.BUILT_IN:
            if format.name in _FORMATS and (reader := import_module(str(format.reader))).sniff(source):
                limits.NESTING.check(_LEVELS_OF_A_FILE * (files_around + 1), self._rebuilder.path)
                if format.name in _NUMPY_FORMATS:
                    return self._arrays(reader, source, binary)
                if format.name == "pytorch":
                    return self._pickles(source, binary)
                return self._other(source, binary)
        return None

    def _arrays(self, reader: ModuleType, source: Input, binary: Binary) -> Embedded:
        """Their pickles join the graph of this one, so files inside those count towards the same limits."""
        steps = self._rebuilder.steps
        with self._paying_for_failure():
            contents = reader.contents(source, steps)
        steps.spend(_STEPS_OF_AN_ARRAY * len(contents.entries))
        if not contents.pickles:  # which have paid for their own bytes
            steps.header_bytes.spend(max(0, binary.storage.size - sum(each.nbytes for _, each in contents.entries)))
        self.globals |= contents.globals
        is_partial = contents.notes or (source.archive is not None and source.archive.shadowed)
        return Embedded(contents.root(), binary, bool(is_partial))

    def _pickles(self, source: Input, binary: Binary) -> Embedded:
        objects = Objects(source, self._rebuilder.steps)
        for saved in objects.saved:
            self.globals |= saved.pickle.globals
        return Embedded(objects.root(self._rebuilder), binary, bool(objects.notes))

    def _other(self, source: Input, binary: Binary) -> Embedded:
        steps = self._rebuilder.steps
        with self._paying_for_failure():
            checkpoint = formats.read(source)
        steps.spend(_STEPS_OF_A_TENSOR * (len(checkpoint) + len(checkpoint.metadata)))
        steps.header_bytes.spend(max(0, binary.storage.size - checkpoint.nbytes))
        return Embedded({**checkpoint.metadata, **checkpoint}, binary, bool(checkpoint.origin.notes))

    @contextmanager
    def _paying_for_failure(self) -> Iterator[None]:
        try:
            with parsing(self._rebuilder.path):
                yield
        except FormatError:
            self._rebuilder.steps.spend(_STEPS_OF_A_FAILURE)
            raise
