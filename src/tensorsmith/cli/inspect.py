"""`tensorsmith inspect`"""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain
from typing import Any

from tensorsmith.base.text import figure, printable, shortened, without_secrets
from tensorsmith.base.units import counted, format_size
from tensorsmith.cli.folding import fold, naturally
from tensorsmith.cli.options import Parser, keywords
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import print_json, print_table, section, table
from tensorsmith.commands.listing import Listing, Traits
from tensorsmith.errors import ArgumentError

_ORDERS = ("name", "size", "max", "std")
_STATISTICS = ("min", "max", "mean", "std", "zeros", "nan", "inf")

Entry = dict[str, Any]


def add_arguments(parser: Parser) -> None:
    parser.add_source()
    parser.add_reading()
    parser.add_flag("--json", "print JSON")
    parser.add_flag("--hash", "add each tensor's SHA-256, which reads all the data")
    parser.add_flag("--stats", "add the range, mean, deviation and counts of zeros, NaN and infinity; mark outliers")
    parser.add_flag("--unfold", "show each repeated layer, and all metadata")
    parser.add_argument("--depth", metavar="N", type=int, help="show a tree of N levels, with each branch's totals")
    parser.add_argument("--sort", choices=_ORDERS, help="all but name put the largest first; max and std need --stats")
    parser.add_options(["threads"])
    parser.add_examples(
        "model.pt",
        "model-folder/ --depth 4",
        "model-folder/ --include '*.attn.*' --stats --sort max",
        "model.safetensors --json --hash",
    )


def _refuse_conflicts(options: Namespace) -> None:
    if options.depth is not None and options.depth < 1:
        raise ArgumentError(f"--depth counts levels from 1, so it can't be {options.depth}")
    if options.depth and (options.stats or options.hash) and not options.json:
        raise ArgumentError("the tree of --depth has only totals. Leave it out to see --stats or --hash.")
    if options.sort in ("max", "std") and not options.stats:
        raise ArgumentError(f"--sort {options.sort} needs --stats")


def run(options: Namespace) -> int:
    _refuse_conflicts(options)
    with progress_bar("Reading") as progress:
        listing = Listing.of(**keywords(options, without=("json", "unfold", "depth", "sort")), progress=progress)
    if order := options.sort:
        listing.sort(lambda name: _sort_key(order, name, listing))
    if options.json:
        _print_json(listing, options.depth)
    else:
        _print(listing, options)
    return 0


def _print_json(listing: Listing, depth: int | None) -> None:
    outline = listing.outline()
    if depth:
        from tensorsmith.cli.tree import Branch

        outline["tree"] = Branch.of(listing.checkpoint, depth).as_dicts()
    print_json(outline, listing.entries())


def _sort_key(order: str, name: str, listing: Listing) -> Any:
    if order == "name":
        return naturally(name)
    if order == "size":
        return -listing.checkpoint[name].nbytes
    summary = listing.summaries.get(name)
    if summary is None:
        return 1  # after all others
    if summary.nans or summary.infinities:
        return -math.inf
    return -summary.max_abs if order == "max" else -summary.std


def _quantization(found: Entry) -> str:
    bits = found["bits_per_weight"]
    return f"{found['scheme']} of {found['shape']}, {bits:.3g} bits a weight" if bits else str(found["scheme"])


def _row(entry: Entry, count: int | None, statistics: Sequence[str]) -> list[str]:
    remarks = (
        entry.get("sha256"),
        entry.get("unreadable"),
        _quantization(entry["quantization"]) if "quantization" in entry else entry.get("stored_as"),
        entry.get("overflows_float16") and "overflows float16",
        f"outlier: {entry['outlier']}" if "outlier" in entry else None,
    )
    figures = [] if count is None else [f"{count:,}"]
    figures.append(format_size(entry["nbytes"] * (count or 1)))
    figures += [figure(entry.get(key)) for key in statistics]
    return [entry["name"], entry["dtype"], str(entry["shape"]), *figures, "  ".join(filter(None, remarks))]


def _folded_entries(listing: Listing) -> list[tuple[Entry, int]]:
    """With how many tensors each stands for, whose values its statistics cover. An outlier stays apart."""
    outliers, summaries = listing.outliers, listing.summaries
    named = zip(listing.checkpoint, listing.traits, strict=True)
    folds = fold((name, traits.unshared() if name in outliers else traits) for name, traits in named)
    entries = []
    for glob, traits, members in folds:
        entry = {"name": glob, **traits.as_dict()}
        if members[0] in summaries:
            summary = reduce(lambda a, b: a.then(b), (summaries[name] for name in members))
            entry |= summary.as_dict(traits.example)
        if members[0] in outliers:
            entry["outlier"] = outliers[members[0]]
        entries.append((entry, len(members)))
    return entries


def _print_tensors(listing: Listing, *, sort: str | None, unfold: bool) -> None:
    statistics = _STATISTICS if listing.summaries else ()
    folds = [] if unfold or listing.has_hashes else _folded_entries(listing)
    is_folded = any(members > 1 for _, members in folds)
    if sort == "size":
        folds.sort(key=lambda each: -each[0]["nbytes"] * each[1])
    header = ["name", "dtype", "shape", *(["count"] if is_folded else []), "size", *statistics]
    header.append("sha256" if listing.has_hashes else "")

    def rows() -> Iterator[list[str]]:
        yield header
        if is_folded:
            yield from (_row(entry, members, statistics) for entry, members in folds)
        else:
            yield from (_row(entry, None, statistics) for entry in listing.entries())

    print_table(rows, "<<<".ljust(len(header) - 1, ">") + "<")


def _totals(distinct: list[Traits]) -> str:
    groups: dict[str, list[Traits]] = {}
    for traits in distinct:
        groups.setdefault(traits.example.dtype.name, []).append(traits)
    if len(groups) > 1:
        groups["all"] = distinct
    rows = (
        [
            dtype,
            counted(sum(each.count for each in group), "tensor"),
            counted(sum(each.count * each.example.size for each in group), "element"),
            format_size(sum(each.count * each.example.nbytes for each in group)),
        ]
        for dtype, group in groups.items()
    )
    return table(rows, "<>>>", "  ")


def _print_tree(listing: Listing, options: Namespace) -> None:
    from tensorsmith.cli.tree import COLUMNS, Branch

    top = Branch.of(listing.checkpoint, options.depth)
    print_table(lambda: chain([COLUMNS], top.rows(sort=options.sort, unfold=options.unfold)), "<>>>>")


def _print(listing: Listing, options: Namespace) -> None:
    outline, count, unfold = listing.outline(), len(listing.checkpoint), options.unfold
    size = format_size(sum(each.count * each.example.nbytes for each in listing.distinct))
    print(f"{printable(without_secrets(options.source))}: {outline['format']}, {counted(count, 'tensor')}, {size}")
    if count:
        print()
        if options.depth:
            _print_tree(listing, options)
        else:
            _print_tensors(listing, sort=options.sort, unfold=unfold)
        print(f"\nTotals\n{_totals(listing.distinct)}")
    metadata = [[key, value if unfold else shortened(value, 80)] for key, value in outline["metadata"].items()]
    flag = None if unfold else "--unfold"
    for text in (
        *section("Tied", [[" = ".join(names)] for names in outline["ties"]], flag),
        *section("Metadata", metadata, flag),
        *section("Foreign classes (not imported)", [[name] for name in outline["foreign_classes"]], flag),
        *section("Left out", [[note] for note in outline["left_out"]], flag),
    ):
        print(f"\n{text}")
