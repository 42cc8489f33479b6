"""A tokenizer's entries in GGUF metadata. Only `tokens`, `types` and `elements` read the long ones."""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import Any, TypeGuard

from tensorsmith.base import limits
from tensorsmith.formats.gguf.entries import typed
from tensorsmith.formats.gguf.keys import NO_ARCHITECTURE
from tensorsmith.formats.gguf.values import STRING, Value
from tensorsmith.models.vocabulary.tokens import EXTRAS_KEY, NORMAL, PREFIX, padding_name

_ABRIDGED = r"\[[\d,]+ values\]"  # how a long array is shown


class UnrestorableError(Exception):
    """Says why no tokenizer can be made from the metadata."""


class Stored:
    def __init__(self, metadata: Mapping[str, str]) -> None:
        self.metadata = metadata
        self.extras = _extras(metadata)

    def text(self, name: str) -> str | None:
        return self.metadata.get(PREFIX + name)

    def flag(self, name: str, default: bool) -> bool:
        text = self.text(name)
        return default if text is None else text.lower() in ("true", "1")

    def id(self, name: str) -> int | None:
        """None also for one that is past the vocabulary, as in llama.cpp."""
        text = self.text(f"{name}_token_id") or ""
        return int(text) if re.fullmatch(r"\d{1,9}", text) and int(text) < len(self.tokens) else None

    def require(self, name: str, type_name: str, *, for_each_token: bool = False) -> None:
        value = self.metadata.get(PREFIX + name)
        if value is None or (not _is_typed(value) and re.fullmatch(_ABRIDGED, value)):
            raise UnrestorableError(f"the file lacks {PREFIX}{name}")
        has_type = value.type_name == type_name if _is_typed(value) else value.startswith("[")
        if not has_type:
            raise UnrestorableError(f"{PREFIX}{name} is not of the type {type_name}")
        tokens = self.metadata[f"{PREFIX}tokens"]
        if for_each_token and isinstance(value, Value) and isinstance(tokens, Value) and value.length < tokens.length:
            raise UnrestorableError(f"{PREFIX}{name} has fewer entries than there are tokens")

    def elements(self, name: str) -> Iterator[Any]:
        """Also if the array has been text in another format."""
        return typed(PREFIX + name, self.metadata[PREFIX + name], NO_ARCHITECTURE).elements()

    @cached_property
    def tokens(self) -> list[str]:
        """Without the padding at the end."""
        tokens = list(islice(self.elements("tokens"), limits.ENTRIES.value + 1))
        limits.ENTRIES.check(len(tokens), f"{PREFIX}tokens")
        while tokens and tokens[-1] == padding_name(len(tokens) - 1):
            tokens.pop()
        return tokens

    @cached_property
    def types(self) -> array[int]:
        types = array("i", () if self.text("token_type") is None else self.elements("token_type"))
        return (types + array("i", [NORMAL]) * len(self.tokens))[: len(self.tokens)]


def _is_typed(value: str) -> TypeGuard[Value]:
    """An array that has been through another format is JSON text instead."""
    return isinstance(value, Value) and value.kind != STRING


def _extras(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    """None for another converter's file."""
    try:
        content = json.loads(metadata.get(EXTRAS_KEY, "null"))
    except (ValueError, RecursionError):
        return None
    return content if isinstance(content, dict) else None
