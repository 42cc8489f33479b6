"""Shortcuts through a pickle: a pattern reads, all at once, the instructions that make one common object.

A shortcut leaves out of the memo the parts that a real pickler never refers to again. If a pickle does refer
to one, or has any fault, `unpickle` starts again without shortcuts. So they change the cost, and never the outcome.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

# Patterns of single instructions, and of a tuple of up to eight integers.
_FETCH = rb"(?:h.|j....)"
_INTEGER = rb"(?:K.|M..|J....|\x8a\x05.{5}|\x8a\x06.{6})"
_PARTS = {
    b"FETCH": _FETCH,
    b"INTEGERS": rb"(?:%s\x85|%s{2}\x86|%s{3}\x87|\(%s{4,8}t)" % ((_INTEGER,) * 4),
    b"INTEGER": _INTEGER,
    b"TEXT": rb"(?:X.\0\0\0|\x8c.)[ -~]{0,255}",  # a pattern can't count, so `text_of` checks the length
}
_LONG1, _BININT, _BINUNICODE = b"\x8aJX"


class Skipped(NamedTuple):
    """What a shortcut has read. If it didn't apply, `end` is where it started."""

    end: int  # in the window
    steps: int
    next_index: int  # of the memo


# Takes the window, the position of a fetch in it, the memo's next index, the stack and the memo.
Shortcut: TypeAlias = Callable[[bytes, int, int, list[Any], dict[int, Any]], Skipped]


class MismatchError(LookupError):
    """The instructions look like the pattern's, and are something else. Like a miss in the memo, it ends a shortcut."""


def compiled(pattern: bytes) -> re.Pattern[bytes]:
    """The pattern is verbose, and may use the names of `_PARTS`."""
    for name, part in _PARTS.items():
        pattern = pattern.replace(name, part)
    return re.compile(pattern, re.DOTALL | re.VERBOSE)


def fetched(instruction: bytes, memo: dict[int, Any]) -> Any:
    return memo[int.from_bytes(instruction[1:], "little")]


def all_fetched(instructions: bytes, memo: dict[int, Any]) -> list[Any]:
    return [fetched(each, memo) for each in re.findall(_FETCH, instructions, re.DOTALL)]


def integer_of(instruction: bytes) -> int:
    if instruction[0] == _LONG1:
        return int.from_bytes(instruction[2:], "little", signed=True)
    return int.from_bytes(instruction[1:], "little", signed=instruction[0] == _BININT)


def integers_of(instructions: bytes) -> tuple[int, ...]:
    return tuple(map(integer_of, re.findall(_INTEGER, instructions, re.DOTALL)))


def text_of(instruction: bytes) -> str:
    text = instruction[5:] if instruction[0] == _BINUNICODE else instruction[2:]
    if len(text) != instruction[1]:
        raise MismatchError
    return text.decode()
