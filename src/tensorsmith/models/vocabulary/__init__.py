"""A tokenizer as GGUF metadata, and the way back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tensorsmith.base.scope import Scope
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.config import Section
from tensorsmith.storage.places import Place


class Exported(NamedTuple):
    entries: dict[str, Value]
    warnings: list[str]


class Imported(NamedTuple):
    files: dict[str, Callable[[], bytes]]  # by name. Each is made only when it is written
    warnings: list[str]


def to_gguf(folders: Sequence[Place], scope: Scope, config: Section, rows: int) -> Exported:
    """The tokenizer is that of the first folder, and the model's own is the last. `rows` are the embedding's."""
    raise NotImplementedError


def from_gguf(metadata: Mapping[str, str]) -> Imported:
    raise NotImplementedError
