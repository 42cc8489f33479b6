"""Where output goes, and in which format."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from tensorsmith import formats
from tensorsmith.base.scope import Scope
from tensorsmith.base.units import parse_size
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import Input
from tensorsmith.storage.places import PathLike, Place, as_place

_DEFAULT_SHARD_BYTES = 5 * 10**9


class Destination(NamedTuple):
    path: Place
    format: formats.Format
    max_shard_size: int | None  # None for a single file
    big_endian: bool = False

    @property
    def is_folder(self) -> bool:
        return self.max_shard_size is not None and not self.is_split

    @property
    def is_split(self) -> bool:
        """Whether `path` stands for llama.cpp's numbered files, which lie beside it."""
        return self.max_shard_size is not None and self.format.name == "gguf"

    @classmethod
    def parse(cls, given: PathLike, keywords: Mapping[str, Any]) -> Destination:
        format_name, max_shard_size = keywords.get("format"), keywords.get("max_shard_size")
        byte_order = keywords.get("byte_order", "little")
        path, big_endian = as_place(given), byte_order == "big"
        if given == "":
            raise ArgumentError("the destination is empty. Give a file name, or a folder with a final '/'.")
        if byte_order not in ("little", "big"):
            raise ArgumentError(f"the byte order is 'little' or 'big', not {byte_order!r}")
        asked = None if format_name is None else formats.writer_named(format_name)
        is_folder = str(given).endswith(("/", os.sep)) or Input(path, Scope()).is_folder
        if not is_folder:
            format = asked or formats.writer_for_extension(path.suffix)
            if max_shard_size is None:
                if format is None:
                    raise _unknown_format(given, path)
                return cls(path, format, None, big_endian)
            if format and format.name == "gguf":
                return cls(path, format, _shard_size(max_shard_size), big_endian)
            if formats.writer_for_extension(path.suffix):
                raise ArgumentError(f"shards go in a folder, but {path} is one file. End the destination with '/'.")
        # A name without a format's extension is a folder's too, if it is to have shards.
        format = asked or formats.writer_named("safetensors")
        if "shards" not in format.abilities or big_endian:
            advice = ". For GGUF, split or not, name a file, such as model.gguf." if format.name == "gguf" else ""
            raise ArgumentError(f"a model folder is written as little-endian safetensors only{advice}")
        return cls(path, format, _DEFAULT_SHARD_BYTES if max_shard_size is None else _shard_size(max_shard_size))


def _unknown_format(given: PathLike, path: Place) -> ArgumentError:
    end_it = "End it" if isinstance(given, str) else "Give it as text, since a Path drops a slash, and end it"
    return ArgumentError(
        f"the name {path} shows no format that can be written. {end_it} with '/' for a model folder, "
        f"or use --format or an extension: {formats.writer_choices()}."
    )


def _shard_size(given: int | str) -> int:
    size = parse_size(given)
    if size < 1:
        raise ArgumentError(f"the largest shard size must be positive, not {given!r}")
    return size
