"""Bounds on what a file may ask of us. Each is far above what real models need.

They are set so that a file which passes one is refused within seconds and 1 GiB. `fuzz/extremes.py` checks that.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from tensorsmith.base.units import MIB, parse_size
from tensorsmith.errors import ArgumentError, FormatError


class LimitError(FormatError):
    """A file that may be sound, but asks for more than is allowed."""


class Limit(NamedTuple):
    variable: str
    default: int
    counts: str

    @property
    def value(self) -> int:
        given = os.environ.get(self.variable)
        try:
            return parse_size(given) if given else self.default
        except ArgumentError:
            raise LimitError(f"{self.variable} must be a number such as 5000, 20M or 1GiB, not {given!r}") from None

    def refusal(self, where: object) -> LimitError:
        return LimitError(
            f"{where}: more than the limit of {self.value:,} {self.counts}. "
            f"If you trust the file, raise the limit with {self.variable}."
        )

    def check(self, amount: int, where: object) -> None:
        if amount > self.value:
            raise self.refusal(where)


class Budget:
    """What is left of a limit, for work that adds up as a file is parsed."""

    __slots__ = ("_limit", "_where", "left", "scale")

    def __init__(self, limit: Limit, where: object, scale: int = 1) -> None:
        self._limit, self._where, self.scale, self.left = limit, where, scale, limit.value * scale

    def spend(self, amount: int = 1) -> None:
        self.left -= amount
        if self.left < 0:
            raise self._limit.refusal(self._where)


HEADER_BYTES = Limit("TENSORSMITH_MAX_HEADER_BYTES", 100 * MIB, "bytes of header, index, pickle or names")
# A step is one instruction of a pickle, or anything else that takes about a microsecond or 64 bytes.
STEPS = Limit("TENSORSMITH_MAX_STEPS", 10_000_000, "steps of parsing")
ENTRIES = Limit("TENSORSMITH_MAX_ENTRIES", 1_000_000, "named entries")
EXPANSION = Limit("TENSORSMITH_MAX_EXPANSION", 10_000, "bytes of data for each byte of the file")
NESTING = Limit("TENSORSMITH_MAX_NESTING", 200, "levels of nesting")


def check_expansion(nbytes: int, file_bytes: int, where: object) -> None:
    EXPANSION.check(nbytes // max(file_bytes, MIB), where)
