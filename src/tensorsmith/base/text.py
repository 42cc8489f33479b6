"""Text from a file stays text: these make it safe for a terminal or a page."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

_NOTEBOOK_ROWS = 200


def printable(text: str) -> str:
    """Spell out control and invisible characters, which could otherwise drive the terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def without_secrets(text: str) -> str:
    """The text without the user, password and query of each URL in it, which may be credentials."""
    return re.sub(r"://(?:[^/?#\n]*@)?([^?#\s]*)\S*", r"://\1", text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def as_html(value: object) -> str:
    import html

    return html.escape(printable(str(value)))


def notebook_table(caption: str, header: Sequence[str], rows: Iterable[Sequence[object]], count: int) -> str:
    """The first rows of `count`. The class keeps a notebook from reading `$` as mathematics."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{as_html(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in islice(rows, _NOTEBOOK_ROWS))
    rest = f"<p>and {count - _NOTEBOOK_ROWS:,} more</p>" if count > _NOTEBOOK_ROWS else ""
    table = f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>" if count else ""
    return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{as_html(caption)}</b></p>{table}{rest}</div>'
