"""llama-imatrix's files: how strongly each column of a weight was driven while the model read some text.

The GGUF form has `<weight>.in_sum2` and `<weight>.counts`, with a row for each expert. The older form is a number of
entries, then each one's name, count and sums, and perhaps the number of chunks and the text's name.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.formats import gguf
from tensorsmith.formats.base import Input, parsing, stored_tensor
from tensorsmith.sources.expression import evaluated, term, where
from tensorsmith.sources.view import View

_SUMS, _COUNTS = ".in_sum2", ".counts"
_LONGEST_TEXT = 4096  # of a name or a path, in the older form
_ADVICE = "Give a file that llama-imatrix wrote."


class Imatrix(NamedTuple):
    entries: dict[str, View]  # by the weight's name: its mean squared inputs, which are read when they are needed
    dataset: str | None = None
    chunk_count: int = 0


def read(source: Input) -> Imatrix:
    if source.is_folder:
        raise source.error(f"this is a folder, and no importance matrix. {_ADVICE}")
    with parsing(source.path):
        return _read_gguf(source) if gguf.sniff(source) else _read_older(source)


def _read_gguf(source: Input) -> Imatrix:
    file = gguf.read(source)
    weights = dict.fromkeys(name.rpartition(".")[0] for name in file if name.endswith((_SUMS, _COUNTS)))
    if not weights:
        raise source.error(f"this GGUF file is no importance matrix. {_ADVICE}")
    entries = {name: _means(source, name, file.get(name + _SUMS), file.get(name + _COUNTS)) for name in weights}
    datasets = file.metadata_value("imatrix.datasets") if "imatrix.datasets" in file.metadata else None
    dataset = str(datasets[0]) if isinstance(datasets, list) and datasets else None
    return Imatrix(entries, dataset, int(file.metadata.get("imatrix.chunk_count", 0)))


def _means(source: Input, name: str, sums: Tensor | None, counts: Tensor | None) -> View:
    """To an expert that was never chosen, all columns matter alike."""
    if sums is None or counts is None:
        raise source.error(f"the file is damaged: it lacks the sums or the counts of {name!r}")
    if problem := sums.source.problem or counts.source.problem:
        raise source.error(f"{name!r} can't be read: {problem}")
    rows = counts.size
    are_floats = sums.dtype.name == counts.dtype.name == "float32"
    if not (are_floats and sums.size and sums.size == rows * sums.shape[-1]):
        raise source.error(f"the file is damaged: {name!r} should have rows of float32 sums, and a count for each")
    count = term(counts.reshape(rows, 1))
    return evaluated(where(term(0) < count, term(sums.reshape(rows, -1)) / count, 1))


def _read_older(source: Input) -> Imatrix:
    storage, position = source.storage, 0

    def take(size: int) -> bytes:
        nonlocal position
        position += size
        return storage.read(position - size, size)

    def integers(count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}i", take(4 * count))

    def require(is_sound: bool) -> None:
        if not is_sound:
            raise source.error(f"this is no importance matrix, or it is damaged. {_ADVICE}")

    def text(length: int) -> str:
        require(0 <= length <= _LONGEST_TEXT)
        return take(length).decode(errors="backslashreplace")

    (entry_count,) = integers(1)
    require(0 < entry_count < storage.size)
    entries: dict[str, View] = {}
    for _ in range(entry_count):
        name = text(*integers(1))
        count, size = integers(2)
        require(bool(name) and size > 0)
        storage.require(position, 4 * size)
        sums = stored_tensor(storage, position, DTYPES["float32"], (size,))
        position += sums.nbytes
        entries[name] = evaluated(term(sums) / count) if count > 0 else sums
        limits.ENTRIES.check(len(entries), source.path)
    if position == storage.size:
        return Imatrix(entries)
    chunk_count, length = integers(2)
    return Imatrix(entries, text(length), chunk_count)
