"""Sizes and counts, as people type and read them."""

import re
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tensorsmith.errors import ArgumentError

Item = TypeVar("Item")

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def parse_size(size: int | str) -> int:
    """Bytes in `5GB`, `1.5 GiB` or `300m`. As in transformers, GB is 10^9 and GiB is 2^30."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise ArgumentError(f"{size!r} is not a size. Write it like 500MB, 5GB or 2GiB.")
    number, prefix, binary = match.groups()
    power = " kmgt".index((prefix or " ").lower())
    unit: int = (1024 if binary else 1000) ** power
    return round(float(number) * unit)


def format_size(nbytes: int) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if nbytes >= 0.9995 * 1000**power:
            return f"{nbytes / 1000**power:.3g} {unit}"
    return f"{nbytes} B"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def batches(sizes: Iterable[tuple[Item, int]], most: int) -> Iterator[list[Item]]:
    """Neighbouring items whose sizes add up to at most `most`. One that is larger stands alone."""
    items: list[Item] = []
    total = 0
    for item, size in sizes:
        if items and total + size > most:
            yield items
            items, total = [], 0
        items.append(item)
        total += size
    yield items
