"""A run as one HTML page. Its script draws the map and the curves from JSON, and sets names only as text."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from tensorsmith.base.text import as_html, printable
from tensorsmith.commands.pages import RAMP, filled_page
from tensorsmith.commands.track.report import COLUMNS, Run, RunFinding, curves_of

_FINDINGS_SHOWN = 1000
_DIGITS = 5  # more than a chart can show


def _json(value: object) -> str:
    """Without a `<`, nothing in it can end its element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _rounded(values: list[float | None]) -> list[float | None]:
    return [value and float(f"{value:.{_DIGITS}g}") for value in values]


def _tensors(run: Run) -> Iterator[dict[str, Any]]:
    for curve in curves_of(run):
        figures = {key: _rounded(curve[key]) for key in ("norm", "max_abs", "update")}
        counts = enumerate(zip(curve["nan"], curve["inf"], strict=True))
        yield {"name": printable(curve["name"]), "bad": [number for number, pair in counts if any(pair)], **figures}


def _row(finding: RunFinding) -> str:
    checkpoint, kind, tensor, index, message = map(as_html, finding.cells())
    cells = checkpoint, kind, tensor and f"<button>{tensor}</button>", index, message
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _findings(run: Run) -> str:
    if run.ok:
        return ""
    head = "".join(f"<th>{column}</th>" for column in COLUMNS)
    rows = "\n".join(map(_row, run.findings[:_FINDINGS_SHOWN]))
    rest = len(run.findings) - _FINDINGS_SHOWN
    return f"<tr>{head}</tr>{rows}" + (f"<caption>and {rest:,} more, which --json has</caption>" if rest > 0 else "")


def render(run: Run) -> str:
    first = next((each.tensor for each in run.findings if each.tensor in run.tensors), None) or run.tensors[0]
    outline = {
        "checkpoints": list(map(printable, run.checkpoints)),
        "steps": run.steps,
        "first": printable(first),
        "ramp": RAMP,
    }
    return filled_page(
        __package__,
        verdict=run.verdict,
        is_good=run.ok,
        notes="".join(f"<p>Left out {as_html(note)}</p>" for note in run.left_out),
        findings=_findings(run),
        outline=_json(outline),
        tensors=",\n".join(map(_json, _tensors(run))),
    )
