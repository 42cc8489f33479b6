"""What every kind of tokenizer has: its tokens, and their types."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorsmith.formats.gguf.values import Value

PREFIX = "tokenizer.ggml."
# JSON, with the settings that llama.cpp has no key for. Only the way back reads it.
EXTRAS_KEY = "tokenizer.tensorsmith.extras"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
SPACE = "▁"
FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")


class AddedToken(NamedTuple):
    """One that is cut out of the text before the rest is tokenised."""

    content: str
    special: bool = False
    normalized: bool = False  # it is looked for after the normalizer has run
    lstrip: bool = False  # it swallows the white space before it
    rstrip: bool = False
    single_word: bool = False


def padding_name(id: int) -> str:
    return f"[PAD{id}]"


@dataclass
class Vocabulary:
    """On its way to GGUF. The lists are by id, and have one entry for each row of the embedding."""

    rows: int
    own_size: int = 0  # how many tokens the tokenizer's model has, before any is added
    next_id: int = 0  # that transformers gives to a new token
    ids: dict[str, int] = field(default_factory=dict)  # by transformers' spelling. Added ones may lie past the rows
    added: dict[int, AddedToken] = field(default_factory=dict)
    entries: dict[str, Value] = field(default_factory=dict)  # by their keys, less PREFIX
    extras: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.tokens = [""] * self.rows  # in llama.cpp's spelling. Empty where there is none
        self.types = array("i", [NORMAL]) * self.rows

    def add(self, batches: Iterable[dict[str, int]]) -> None:
        for batch in batches:
            self.ids |= batch
        if not self.ids:
            raise ValueError("it has no tokens")
        self.own_size = self.next_id = len(self.ids)
        for token, id in self.ids.items():
            if id < self.rows:
                if self.tokens[id]:
                    raise ValueError(f"{self.tokens[id]!r} and {token!r} both have the id {id}")
                self.tokens[id] = token

    def merged_ids(self, pairs: list[list[str]]) -> list[int]:
        """Of the token that each merge makes."""
        try:
            return [self.ids[left + right] for left, right in pairs]
        except (KeyError, ValueError):
            wrong = next(pair for pair in pairs if len(pair) != 2 or "".join(pair) not in self.ids)
            raise ValueError(f"the merge {' '.join(wrong)!r} makes no token of the vocabulary") from None


class Pipeline(NamedTuple):
    """The parts of tokenizer.json that depend on the kind."""

    normalizer: dict[str, Any] | None
    pre_tokenizer: dict[str, Any] | None
    decoder: dict[str, Any]
    model: dict[str, Any]  # without its vocabulary and merges
    merges: Iterator[tuple[str, str]] | None = None
