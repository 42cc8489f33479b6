"""tokenizer.json and vocab.json. As Python's objects they may take hundreds of megabytes, so they come in batches."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.formats.base import Input, parse_json, parsing

_BATCH = 2048
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_TOKEN = rb"%s\s*+:\s*+\d++" % _STRING
_MERGE = rb"(?:\[\s*+%s\s*+,\s*+%s\s*+\]|%s)" % (_STRING, _STRING, _STRING)


class _Container(NamedTuple):
    """A long object or array."""

    opening: bytes  # this and `item` are regular expressions
    item: bytes
    brackets: bytes
    steps: int  # for each item
    contents: str


_VOCABULARY = _Container(rb'"vocab"\s*:\s*\{', _TOKEN, b"{}", 10, "tokens with their ids")
_WHOLE_FILE = _VOCABULARY._replace(opening=rb"\A(?:\xef\xbb\xbf)?\s*\{")
_MERGES = _Container(rb'"merges"\s*:\s*\[', _MERGE, b"[]", 4, "merges")


def read_bytes(file: Input) -> bytes:
    limits.HEADER_BYTES.check(file.storage.size, file.path)
    return file.storage.read(0, file.storage.size)


class TokenizerJson:
    """`outline` is the content, with the vocabulary and the merges left empty."""

    def __init__(self, file: Input) -> None:
        self.file = file
        self._data = read_bytes(file)
        self._token_cuts = self._cuts(_WHOLE_FILE if file.path.name == "vocab.json" else _VOCABULARY)
        self._merge_cuts = self._cuts(_MERGES)
        with parsing(file.path):
            self.outline: Any = parse_json(self._outline().decode("utf-8-sig"), file.path)

    def tokens(self) -> Iterator[dict[str, int]]:
        return self._batches(self._token_cuts, _VOCABULARY)

    def merges(self) -> Iterator[list[list[str]]]:
        """As pairs, which older files join with a space."""
        for batch in self._batches(self._merge_cuts, _MERGES):
            yield [merge.split(" ") if isinstance(merge, str) else merge for merge in batch]

    def _cuts(self, container: _Container) -> list[int]:
        """Where each batch starts, and where the last one ends. Empty if there is no such container."""
        opening = re.search(container.opening, self._data)
        if opening is None:
            return []
        closing = re.escape(container.brackets[1:])
        batch = re.compile(rb"(?:\s*+%s\s*+(?:,|(?=%s))){1,%d}+" % (container.item, closing, _BATCH))
        steps = limits.Budget(limits.STEPS, self.file.path)
        cuts = [opening.end()]
        while found := batch.match(self._data, cuts[-1]):
            steps.spend(container.steps * _BATCH)
            cuts.append(found.end())
        if not re.compile(rb"\s*+" + closing).match(self._data, cuts[-1]):
            raise self.file.error(f"it is damaged or cut short at byte {cuts[-1]:,}, among the {container.contents}")
        return cuts

    def _outline(self) -> bytes:
        parts, start = [], 0
        for cuts in sorted(filter(None, (self._token_cuts, self._merge_cuts))):
            parts.append(self._data[start : cuts[0]])
            start = cuts[-1]
        return b"".join((*parts, self._data[start:]))

    def _batches(self, cuts: list[int], container: _Container) -> Iterator[Any]:
        opening, closing = container.brackets[:1], container.brackets[1:]
        for start, stop in pairwise(cuts):
            with parsing(self.file.path):
                batch = json.loads((opening + self._data[start:stop].removesuffix(b",") + closing).decode())
            yield batch
