"""Results as Markdown, and their places in docs/performance.md."""

import re
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/performance.md"
COLUMNS = ["Work", "tensorsmith", "Fastest peer", "Ratio", "Target", "Floor"]


def _line(cells):
    return f"| {' | '.join(cells)} |"


def _markdown(header, rows):
    return "\n".join([_line(header), "|---" * len(header) + "|", *map(_line, rows)])


def _duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.3 else f"{seconds * 1000:.3g} ms"


def _cost(figure):
    return _duration(figure.seconds) + (f", {figure.mebibytes:,.0f} MiB" if figure.mebibytes else "")


def _ratio(result):
    return f"{result.ratio:.{1 if result.ratio >= 2 else 2}f}x"


def _miss(result):
    return ", missed" if result.ratio < result.target else ""


def _cells(result):
    peer = [f"{result.peer.name}: {_cost(result.peer)}", _ratio(result)] if result.peer else ["", ""]
    target = f"{result.target:.2g}x{_miss(result)}" if result.peer and result.target else ""
    floors = "; ".join(f"{floor.name}: {_duration(floor.seconds)}" for floor in result.floors)
    return [result.work, _cost(result.ours), *peer, target, floors]


def row(result):
    return _line(_cells(result))


def table(results):
    width = len(COLUMNS) if any(result.floors for result in results) else -1
    return _markdown(COLUMNS[:width], [_cells(result)[:width] for result in results])


def matrix(results):
    """Of rows that are called "A to B"."""
    cells = {tuple(result.work.split(" to ")): _ratio(result) + _miss(result) for result in results}
    names = list(dict.fromkeys(source for source, _ in cells))
    rows = [[source, *(cells.get((source, target), "") for target in names)] for source in names]
    return _markdown(["From, to", *names], rows)


def write(suite, text):
    """In place of the table under the comment that names the suite."""
    before, marker, after = PAGE.read_text("utf-8").partition(f"<!-- {suite} -->\n")
    assert marker, f"{PAGE.name} has no place for {suite}"
    PAGE.write_text(before + marker + text + "\n" + re.sub(r"\A(\|.*\n)*", "", after), "utf-8")
