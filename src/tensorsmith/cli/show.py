"""`tensorsmith show`"""

import os
from argparse import Namespace

import tensorsmith as ts
from tensorsmith.base.text import figure, printable
from tensorsmith.cli.options import Parser, keywords
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import table
from tensorsmith.commands.show import Preview
from tensorsmith.errors import ArgumentError

_BARS = 12
_LONGEST_BAR = 50


def add_arguments(parser: Parser) -> None:
    parser.add_source()
    parser.add_argument("name", metavar="NAME", help="the tensor's name")
    parser.add_argument("--slice", metavar="INDEX", help="a part of it, in NumPy's notation")
    parser.add_argument("--plot", metavar="OUT", help="also draw a heat map and a histogram, as .png, .svg or .pdf")
    parser.add_flag("--force", "replace an existing plot")
    parser.add_reading()
    parser.add_options(["threads"])
    parser.add_examples("model.pt lm_head.weight --slice '0:4, :8'", "model-folder/ lm_head.weight --plot head.png")


def _labels(edges: list[float]) -> list[str]:
    """With as few digits as tell them apart. 17 do for any float64."""
    for digits in range(4, 18):
        labels = [f"{edge:.{digits}g}" for edge in edges]
        if len(set(labels)) == len(set(edges)):
            break
    return labels


def _histogram(preview: Preview) -> str:
    low, high, group = preview.stats["min"], preview.stats["max"], len(preview.counts) // _BARS
    counts = [sum(preview.counts[start : start + group]) for start in range(0, len(preview.counts), group)]
    counts = counts if high > low else counts[:1]
    edges = [low * (1 - n / len(counts)) + high * (n / len(counts)) for n in range(len(counts) + 1)]
    # Rounded up, so that a single outlier has a mark.
    bars = ["#" * -(-count * _LONGEST_BAR // max(counts)) for count in counts]
    labels = _labels(edges)
    rows = ([labels[n], "to", labels[n + 1], f"{count:,}", bars[n]] for n, count in enumerate(counts))
    return table(rows, "><>><")


def run(options: Namespace) -> int:
    if os.path.exists(options.name) and not os.path.exists(options.source) and "://" not in options.source:
        raise ArgumentError(f"there is no file {options.source!r}. The file comes first, and then the tensor's name.")
    with progress_bar("Reading") as progress:
        preview = ts.show(**keywords(options), progress=progress)
    stats = "  ".join(f"{key} {figure(value)}" for key, value in preview.stats.items() if key != "overflows_float16")
    parts = [printable(preview.title), preview.text, stats]
    if any(preview.counts):
        parts.append(_histogram(preview))
    print("\n\n".join(parts))
    return 0
