"""Plain text for a terminal. What comes from a file passes through `printable`."""

import json
from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """Spell out control and invisible characters, which could otherwise drive the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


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
