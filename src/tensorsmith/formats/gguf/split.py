"""llama.cpp's split files. The first has the model's metadata, and a reader finds the others by its name."""

from __future__ import annotations

import re

from tensorsmith.errors import ArgumentError
from tensorsmith.formats.gguf.values import Value

PREFIX, COUNT, TENSOR_COUNT = "split.", "split.count", "split.tensors.count"
NAME = re.compile(r"(.*)-\d{5}-of-(\d{5}\.gguf)", re.IGNORECASE)
_MOST_PARTS = 2**16 - 1


def _stem(name: str) -> str:
    part = NAME.fullmatch(name)
    return part[1] if part else re.sub(r"(?i)\.gguf$", "", name)


def names(name: str, count: int) -> list[str]:
    """Of the files that stand for `name`. As with llama.cpp's converter, one alone has no number."""
    if count == 1:
        return [f"{_stem(name)}.gguf" if NAME.fullmatch(name) else name]
    return [f"{_stem(name)}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def family(name: str) -> re.Pattern[str]:
    """The names that this output may have had, with any number of parts."""
    return re.compile(rf"{re.escape(name)}|{re.escape(_stem(name))}(-\d{{5}}-of-\d{{5}})?\.gguf")


def keys(number: int, count: int, tensor_count: int) -> dict[str, Value]:
    """For one part, counted from zero."""
    if count > _MOST_PARTS:
        raise ArgumentError(f"GGUF has up to {_MOST_PARTS:,} parts, and not {count:,}. Give a larger --max-shard-size.")
    return {
        "split.no": Value.of("uint16", number),
        TENSOR_COUNT: Value.of("int32", tensor_count),
        COUNT: Value.of("uint16", count),
    }
