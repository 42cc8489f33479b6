"""Tables and JSON for a terminal."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice

from tensorsmith.base.text import printable

_SECTION_LINES = 12
_WIDEST_COLUMN = 100
_AT_ONCE = 1000


def print_json(content: Mapping[str, object], tensors: Iterable[object] | None = None) -> None:
    """`tensors` is its last entry, which is written a part at a time: all of it could take hundreds of megabytes."""
    text = json.dumps(content, allow_nan=False)
    if tensors is None:
        print(text)
        return
    print(text.removesuffix("}"), end=', "tensors": [')
    rest, separator = iter(tensors), ""
    while part := list(islice(rest, _AT_ONCE)):
        print(separator, json.dumps(part, allow_nan=False)[1:-1], sep="", end="")
        separator = ", "
    print("]}")


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def table_lines(rows: Callable[[], Iterable[Sequence[str]]], alignment: str, indent: str = "") -> Iterator[str]:
    """`alignment` has `<` or `>` for each column. Nothing is cut or wrapped, so a name can be copied.

    `rows` is called twice, so that a long table is never in memory.
    """
    widths = [0] * len(alignment)
    for row in rows():
        widths = list(map(max, widths, map(_width, map(printable, row))))
    widths = [min(_WIDEST_COLUMN, width) for width in widths]

    def padded(cell: str, width: int, side: str) -> str:
        padding = " " * (width - _width(cell))
        return cell + padding if side == "<" else padding + cell

    for row in rows():
        yield indent + "  ".join(map(padded, map(printable, row), widths, alignment)).rstrip()


def table(rows: Iterable[Sequence[str]], alignment: str, indent: str = "") -> str:
    listed = list(rows)
    return "\n".join(table_lines(lambda: listed, alignment, indent))


def print_table(rows: Callable[[], Iterable[Sequence[str]]], alignment: str) -> None:
    sys.stdout.writelines(f"{line}\n" for line in table_lines(rows, alignment))


def section(title: str, rows: list[list[str]], flag: str | None) -> Iterator[str]:
    """Nothing if there are no rows. Given the flag that shows all of them, only the first few."""
    if rows:
        shown = rows[:_SECTION_LINES] if flag else rows
        rest = f"\n  and {len(rows) - len(shown):,} more; {flag} shows all" if len(shown) < len(rows) else ""
        yield f"{title}\n{table(shown, '<<', '  ')}{rest}"
