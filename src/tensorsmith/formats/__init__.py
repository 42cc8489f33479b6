"""The table of formats, and the choice among them.

Modules are imported one at a time, as they are tried, so a common file never pays for a rare format.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple, TypeAlias

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import ArgumentError, TensorsmithError, UnknownFormatError, some_of
from tensorsmith.formats.base import FilePlan, Input, parsing

Ability: TypeAlias = Literal[
    "ties",  # a tied tensor is stored once anyway
    "metadata",  # entries of any name
    "typed metadata",
    "quantized",
    "shards",  # a model folder, whose files a cluster can write
    "in order",  # all literals come first, so the file can be uploaded as a stream
]


class Format(NamedTuple):
    name: str
    reader: str | None  # modules
    writer: str | None = None
    extensions: tuple[str, ...] = ()  # that choose it for writing
    # What its files can hold, and how they can be written. Another package's format is taken to have none of these.
    abilities: frozenset[Ability] = frozenset()

    def plan(self, checkpoint: Checkpoint, *, big_endian: bool = False) -> FilePlan:
        module = import_module(str(self.writer))
        if big_endian and not hasattr(module, "plan_big_endian"):
            raise ArgumentError(f"{self.name} is written little-endian only")
        plan: FilePlan = (module.plan_big_endian if big_endian else module.plan)(checkpoint)
        return plan


def _built_in(name: str, module: str, *extensions: str, can: Iterable[Ability] = (), writer: str = "") -> Format:
    written_by = f"{__name__}.{writer or module}" if extensions else None
    return Format(name, f"{__name__}.{module}", written_by, extensions, frozenset(can))


# The only formats that are folders.
_FOLDERS = (
    _built_in("dcp", "sharded.dcp"),
    _built_in("dtensor", "sharded.ranks"),
    _built_in("deepspeed", "sharded.zero"),
    _built_in("dcp-safetensors", "sharded.hf_writer"),
    _built_in("meta", "sharded.meta"),
    _built_in("orbax", "orbax"),
    _built_in("tensorflow", "tensorflow"),
)
# In the order in which they are tried: the commonest first, and those with the weakest signature last.
BUILT_IN = (
    _built_in("safetensors", "safetensors", ".safetensors", ".sft", can=("metadata", "shards", "in order")),
    _built_in("pytorch", "pytorch", ".pt", ".pth", ".bin", ".ckpt", can=("ties",), writer="pytorch.write"),
    _built_in("gguf", "gguf", ".gguf", can=("metadata", "typed metadata", "quantized")),
    *_FOLDERS,
    _built_in("npy", "numpy.npy", ".npy"),
    _built_in("npz", "numpy.npz", ".npz"),
    _built_in("hdf5", "hdf5", ".h5", ".hdf5", can=("ties",)),
    _built_in("ndlist", "djl", ".ndlist"),
    _built_in("burnpack", "burn.pack", ".bpk", can=("metadata",)),
    _built_in("burn", "burn.record"),
    _built_in("flax", "flax"),
    _built_in("onnx", "onnx"),
    Format("raw", None, f"{__name__}.raw", (".dat",)),
)


def every_format() -> Iterator[Format]:
    """Other packages' formats come last, since looking for them is slow."""
    yield from BUILT_IN
    yield from _plug_ins()


@cache
def _plug_ins() -> list[Format]:
    from importlib.metadata import entry_points

    found = []
    for entry in sorted(entry_points(group="tensorsmith.formats"), key=lambda entry: entry.name):
        try:
            module = import_module(entry.module)
        except Exception as error:
            raise TensorsmithError(f"the format {entry.name!r} of another package fails to load: {error!r}") from error
        reader, writer = (entry.module if hasattr(module, function) else None for function in ("read", "plan"))
        found.append(Format(entry.name, reader, writer, tuple(getattr(module, "EXTENSIONS", ()))))
    return found


def identify(source: Input) -> Any:
    """The module that reads a file or a folder, going by its content. None if there is none."""
    if source.reader is None:
        candidates = _FOLDERS if source.is_folder else every_format()
        readers = (import_module(format.reader) for format in candidates if format.reader)
        source.reader = next((module for module in readers if module.sniff(source)), None)
    return source.reader


def read(source: Input) -> Checkpoint:
    with parsing(source.path):
        module = identify(source)
        if module is None:
            from tensorsmith.formats.unknown import diagnose

            raise UnknownFormatError(f"{source.path}: {diagnose(source)}")
        checkpoint: Checkpoint = module.read(source)
        if source.archive is not None and source.archive.shadowed:
            return checkpoint.derive(notes=[f"earlier zip members also called {some_of(source.archive.shadowed)}"])
        return checkpoint


def writer_for_extension(extension: str) -> Format | None:
    return next((format for format in every_format() if format.writer and extension.lower() in format.extensions), None)


def writer_named(name: str) -> Format:
    """By its name, or by one of its extensions."""
    for format in every_format():
        if format.writer and (name.lower() == format.name or f".{name.lower().lstrip('.')}" in format.extensions):
            return format
    raise ArgumentError(f"can't write the format {name!r}. The choices are {writer_choices()}.")


def writer_choices() -> str:
    return ", ".join(" ".join((format.name, *format.extensions[:1])) for format in every_format() if format.writer)
