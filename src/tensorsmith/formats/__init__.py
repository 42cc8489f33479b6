"""The table of formats, and the choice among them.

Modules are imported one at a time, as they are tried, so a common file never pays for a rare format.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import ArgumentError, UnknownFormatError
from tensorsmith.formats.base import FilePlan, Input, parsing


class Format(NamedTuple):
    name: str
    module: str
    extensions: tuple[str, ...] = ()  # that choose it for writing; none if it is only read


FORMATS = (
    Format("safetensors", "tensorsmith.formats.safetensors", (".safetensors", ".sft")),
    Format("pytorch", "tensorsmith.formats.pytorch"),
    Format("dcp", "tensorsmith.formats.pytorch.distributed.dcp"),
    Format("dtensor", "tensorsmith.formats.pytorch.distributed.ranks"),
    Format("deepspeed", "tensorsmith.formats.pytorch.distributed.zero"),
    Format("folder", "tensorsmith.formats.folder"),
)


def read(source: Input) -> Checkpoint:
    """Open a file or folder as whatever its content shows it to be."""
    with parsing(source.path):
        for format in FORMATS:
            module = import_module(format.module)
            if module.sniff(source):
                checkpoint: Checkpoint = module.read(source)
                return checkpoint
        from tensorsmith.formats.unknown import diagnose

        raise UnknownFormatError(f"{source.path}: {diagnose(source)}")


def find_writer(*, name: str | None, extension: str) -> Format | None:
    writable = [format for format in FORMATS if format.extensions]
    if name is None:
        return next((format for format in writable if extension.lower() in format.extensions), None)
    for format in writable:
        if name.lower() == format.name or f".{name.lower().lstrip('.')}" in format.extensions:
            return format
    raise ArgumentError(f"can't write the format {name!r}. The choices are {writer_choices()}.")


def writer_choices() -> str:
    return ", ".join(f"{format.name} ({format.extensions[0]})" for format in FORMATS if format.extensions)


def planner(format: Format) -> Callable[[Checkpoint], FilePlan]:
    plan: Callable[[Checkpoint], FilePlan] = import_module(format.module).plan
    return plan
