"""A diff as one HTML page that needs nothing else. Every value from a file goes through `as_html`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tensorsmith.base.text import as_html, figure, shortened
from tensorsmith.commands.diff.report import COLUMNS, Diff, TensorDiff
from tensorsmith.commands.numbering import kind_of, layer_of
from tensorsmith.commands.pages import RAMP, filled_page


class _Scale:
    """Colours over the logarithm of the errors that occur, spread over at least a factor of two."""

    def __init__(self, entries: Iterable[TensorDiff]) -> None:
        errors = [math.log10(each.severity) for each in entries if 0 < each.severity < math.inf] or [0.0]
        margin = max(0, math.log10(2) - (max(errors) - min(errors))) / 2
        self.low, self.high = min(errors) - margin, max(errors) + margin

    def cell(self, entry: TensorDiff | None) -> str:
        if entry is None:
            return "<td></td>"
        title = as_html(f"{entry.name}: {entry.status}, relative RMSE {figure(entry.relative_rmse)}. {entry.note}")
        if entry.severity in (0, math.inf):
            look = f'class="cell {"broken" if entry.severity else "same"}"'
        else:
            place = (math.log10(entry.severity) - self.low) / (self.high - self.low) * (len(RAMP) - 1)
            step = max(0, min(int(place), len(RAMP) - 2))
            colour = tuple(round(a + (b - a) * (place - step)) for a, b in zip(*RAMP[step : step + 2], strict=True))
            look = f'class="cell" style="background:rgb{colour}"'
        return f'<td {look} title="{title}" data-name="{as_html(entry.name)}"></td>'


def _map(entries: Sequence[TensorDiff], scale: _Scale) -> str:
    """A name's first number is its layer. Further numbers, such as experts', share a cell that shows the worst."""
    kinds: dict[str, dict[int | None, TensorDiff]] = {}
    for entry in entries:
        layer = layer_of(entry.name)
        row = kinds.setdefault(kind_of(entry.name), {})
        row[layer] = max(row.get(layer, entry), entry, key=lambda each: each.severity)
    layers = sorted({layer for row in kinds.values() for layer in row if layer is not None})
    columns: list[int | None] = [None, *layers] if any(None in row for row in kinds.values()) else [*layers]
    head = "".join(f"<th>{'' if layer is None else layer}</th>" for layer in columns)
    rows = (
        f"<tr><th>{as_html(kind)}</th>{''.join(scale.cell(row.get(layer)) for layer in columns)}</tr>"
        for kind, row in sorted(kinds.items(), key=lambda item: None in item[1])
    )
    return f"<tr><th>{'layer' if layers else ''}</th>{head}</tr>{''.join(rows)}"


def _row(entry: TensorDiff) -> str:
    errors = entry.max_rel, entry.rmse, entry.relative_rmse, entry.cosine
    keys = (None, None, entry.mismatches, entry.max_abs, None, *errors, None)
    cells = (
        f"<td>{as_html(text)}</td>" if key is None else f'<td data-key="{min(key, 1e308)}">{as_html(text)}</td>'
        for text, key in zip(entry.cells(), keys, strict=True)
    )
    return f'<tr class="{entry.status}">{"".join(cells)}</tr>'


def _section(title: str, items: Sequence[str], *, is_open: bool = True) -> str:
    listed = "".join(f"<li>{as_html(item)}</li>" for item in items)
    start = "<details open>" if is_open and len(items) <= 20 else "<details>"
    return f"{start}<summary>{title} ({len(items):,})</summary><ul>{listed}</ul></details>" if items else ""


def render(report: Diff) -> str:
    scale = _Scale(report.tensors)
    metadata = [
        f"{key}: {shortened(repr(a), 200)} against {shortened(repr(b), 200)}" for key, (a, b) in report.metadata.items()
    ]
    sections = (
        _section("Hints", report.hints),
        _section("Only in A", report.only_in_a),
        _section("Only in B", report.only_in_b),
        _section("Left out", report.left_out),
        _section("Metadata that differs", metadata, is_open=False),
    )
    return filled_page(
        __package__,
        verdict=report.verdict,
        is_good=report.equal,
        a=as_html(report.a),
        b=as_html(report.b),
        sections="".join(sections),
        map=_map(report.tensors, scale),
        low=f"{10**scale.low:.2g}",
        high=f"{10**scale.high:.2g}",
        head="".join(f"<th><button>{column}</button></th>" for column in COLUMNS),
        rows="\n".join(map(_row, report.worst_first())),
    )
