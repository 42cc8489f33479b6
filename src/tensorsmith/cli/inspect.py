"""`tensorsmith inspect`"""

from argparse import Namespace
from typing import Any

import tensorsmith as ts
from tensorsmith.base.text import figure, printable, shortened, without_secrets
from tensorsmith.base.units import counted, format_size
from tensorsmith.cli.folding import Fold, fold
from tensorsmith.cli.options import Parser, keywords
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import print_json, section, table

_STATISTICS = ("min", "max", "mean", "std", "zeros", "nan", "inf")

Entry = dict[str, Any]


def add_arguments(parser: Parser) -> None:
    parser.add_source()
    parser.add_reading()
    parser.add_flag("--json", "print JSON")
    parser.add_flag("--hash", "add each tensor's SHA-256, which reads all the data")
    parser.add_flag("--stats", "add each tensor's range, mean, deviation and counts of zeros, NaN and infinity")
    parser.add_flag("--unfold", "show each repeated layer, and all metadata")
    parser.add_threads()
    parser.add_examples("model.pt", "model-folder/ --include '*.attn.*' --unfold", "model.safetensors --json --hash")


def run(options: Namespace) -> int:
    with progress_bar("Reading") as progress:
        description = ts.inspect(**keywords(options, without=("json", "unfold")), progress=progress)
    if options.json:
        print_json(description)
    else:
        print(_render(without_secrets(options.source), description, unfold=options.unfold))
    return 0


def _tensor_table(tensors: list[Entry], unfold: bool) -> str:
    statistics = _STATISTICS if any("mean" in entry for entry in tensors) else ()
    has_hashes = any("sha256" in entry for entry in tensors)
    if unfold or has_hashes or statistics:
        folds = [Fold(entry["name"], [position]) for position, entry in enumerate(tensors)]
    else:
        folds = fold(
            (entry["name"], (entry["dtype"], *entry["shape"], entry.get("unreadable"), entry.get("stored_as")))
            for entry in tensors
        )
    counts = ["count"] if len(folds) < len(tensors) else []
    rows = [["name", "dtype", "shape", *counts, "size", *statistics, "sha256" if has_hashes else ""]]
    for name, members in folds:
        entry = tensors[members[0]]
        remarks = (
            entry.get("sha256"),
            entry.get("unreadable"),
            entry.get("stored_as"),
            entry.get("overflows_float16") and "overflows float16",
        )
        figures = [*(f"{len(members):,}" for _ in counts), format_size(entry["nbytes"] * len(members))]
        figures += [figure(entry.get(key)) for key in statistics]
        rows.append([name, entry["dtype"], str(entry["shape"]), *figures, "  ".join(filter(None, remarks))])
    return table(rows, "<<<".ljust(len(rows[0]) - 1, ">") + "<")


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


def _render(source: str, description: dict[str, Any], *, unfold: bool) -> str:
    tensors = description["tensors"]
    size = format_size(sum(entry["nbytes"] for entry in tensors))
    metadata = [[key, value if unfold else shortened(value, 80)] for key, value in description["metadata"].items()]
    flag = None if unfold else "--unfold"
    return "\n\n".join(
        [
            f"{printable(source)}: {description['format']}, {counted(len(tensors), 'tensor')}, {size}",
            *([_tensor_table(tensors, unfold), f"Totals\n{_totals(tensors)}"] if tensors else []),
            *section("Tied", [[" = ".join(names)] for names in description["ties"]], flag),
            *section("Metadata", metadata, flag),
            *section("Foreign classes (not imported)", [[name] for name in description["foreign_classes"]], flag),
            *section("Left out", [[note] for note in description["left_out"]], flag),
        ]
    )
