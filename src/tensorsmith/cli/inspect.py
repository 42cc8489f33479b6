"""`tensorsmith inspect`"""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import tensorsmith as ts
from tensorsmith.cli.folding import Fold, fold
from tensorsmith.cli.options import Parser, keywords
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import print_json, printable, shortened, table
from tensorsmith.units import counted, format_size

_FOLDED_LINES = 12  # of ties, and of metadata

Entry = dict[str, Any]


def add_arguments(parser: Parser) -> None:
    parser.add_source()
    parser.add_selection()
    parser.add_flag("--json", "print JSON")
    parser.add_flag("--hash", "add each tensor's SHA-256, which reads all the data")
    parser.add_flag("--unfold", "show each repeated layer, and all metadata")
    parser.add_threads()
    parser.add_examples("model.pt", "model-folder/ --include '*.attn.*' --unfold", "model.safetensors --json --hash")


def run(options: Namespace) -> int:
    with progress_bar("Reading") as progress:
        description = ts.inspect(**keywords(options, without=("json", "unfold")), progress=progress)
    if options.json:
        print_json(description)
    else:
        print(_render(options.source, description, unfold=options.unfold))
    return 0


def _tensor_table(tensors: list[Entry], unfold: bool) -> str:
    has_hashes = any("sha256" in entry for entry in tensors)
    if unfold or has_hashes:
        folds = [Fold(entry["name"], [position]) for position, entry in enumerate(tensors)]
    else:
        folds = fold((entry["name"], (entry["dtype"], *entry["shape"], entry.get("unreadable"))) for entry in tensors)
    rows = [["name", "dtype", "shape", "count", "size", "sha256" if has_hashes else ""]]
    for name, members in folds:
        entry = tensors[members[0]]
        remark = entry.get("sha256") or entry.get("unreadable", "")
        size = format_size(entry["nbytes"] * len(members))
        rows.append([name, entry["dtype"], str(entry["shape"]), f"{len(members):,}", size, remark])
    if len(folds) == len(tensors):
        return table(([*row[:3], *row[4:]] for row in rows), "<<<><")
    return table(rows, "<<<>><")


def _totals(tensors: list[Entry]) -> str:
    groups: dict[str, list[Entry]] = {}
    for entry in tensors:
        groups.setdefault(entry["dtype"], []).append(entry)
    if len(groups) > 1:
        groups["all"] = tensors
    rows = (
        [
            dtype,
            counted(len(group), "tensor"),
            counted(sum(entry["size"] for entry in group), "element"),
            format_size(sum(entry["nbytes"] for entry in group)),
        ]
        for dtype, group in groups.items()
    )
    return table(rows, "<>>>", "  ")


def _section(title: str, rows: list[list[str]], unfold: bool) -> Iterator[str]:
    if rows:
        shown = rows if unfold else rows[:_FOLDED_LINES]
        rest = f"\n  and {len(rows) - len(shown):,} more; --unfold shows all" if len(shown) < len(rows) else ""
        yield f"{title}\n{table(shown, '<<', '  ')}{rest}"


def _render(source: str, description: dict[str, Any], *, unfold: bool) -> str:
    tensors = description["tensors"]
    size = format_size(sum(entry["nbytes"] for entry in tensors))
    metadata = [[key, value if unfold else shortened(value, 80)] for key, value in description["metadata"].items()]
    return "\n\n".join(
        [
            f"{printable(source)}: {description['format']}, {counted(len(tensors), 'tensor')}, {size}",
            *([_tensor_table(tensors, unfold), f"Totals\n{_totals(tensors)}"] if tensors else []),
            *_section("Tied", [[" = ".join(names)] for names in description["ties"]], unfold),
            *_section("Metadata", metadata, unfold),
            *_section("Foreign classes (not imported)", [[name] for name in description["foreign_classes"]], unfold),
            *_section("Left out", [[note] for note in description["left_out"]], unfold),
        ]
    )
