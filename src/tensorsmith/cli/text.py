"""Tables and JSON for a terminal."""

import json
from collections.abc import Iterable, Iterator, Sequence

from tensorsmith.base.text import printable

_SECTION_LINES = 12


def print_json(content: object) -> None:
    print(json.dumps(content, allow_nan=False))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def table(rows: Iterable[Sequence[str]], alignment: str, indent: str = "") -> str:
    """`alignment` has `<` or `>` for each column. Nothing is cut or wrapped, so a name can be copied."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [min(100, max(map(_width, column))) for column in zip(*cells, strict=True)]

    def padded(cell: str, width: int, side: str) -> str:
        padding = " " * (width - _width(cell))
        return cell + padding if side == "<" else padding + cell

    return "\n".join(indent + "  ".join(map(padded, row, widths, alignment)).rstrip() for row in cells)


def section(title: str, rows: list[list[str]], flag: str | None) -> Iterator[str]:
    """Nothing if there are no rows. Given the flag that shows all of them, only the first few."""
    if rows:
        shown = rows[:_SECTION_LINES] if flag else rows
        rest = f"\n  and {len(rows) - len(shown):,} more; {flag} shows all" if len(shown) < len(rows) else ""
        yield f"{title}\n{table(shown, '<<', '  ')}{rest}"
