"""Bounds on what a file may ask of us. Each is far above what real models need."""

import os
from typing import NamedTuple

from tensorsmith.errors import FormatError
from tensorsmith.units import MIB, parse_size


class Limit(NamedTuple):
    variable: str
    default: int
    counts: str

    @property
    def value(self) -> int:
        return parse_size(os.environ.get(self.variable, self.default))

    def check(self, amount: int, where: object) -> None:
        if amount > self.value:
            raise FormatError(
                f"{where}: more than the limit of {self.value:,} {self.counts}. "
                f"If you trust the file, raise the limit with {self.variable}."
            )


HEADER_BYTES = Limit("TENSORSMITH_MAX_HEADER_BYTES", 100 * MIB, "bytes in a header, an index or a pickle")
PICKLE_STEPS = Limit("TENSORSMITH_MAX_PICKLE_STEPS", 10_000_000, "instructions in a pickle")
ENTRIES = Limit("TENSORSMITH_MAX_ENTRIES", 2_000_000, "named entries")
EXPANSION = Limit("TENSORSMITH_MAX_EXPANSION", 10_000, "bytes of tensors for each byte of the file")
NESTING = Limit("TENSORSMITH_MAX_NESTING", 200, "levels of nesting")
