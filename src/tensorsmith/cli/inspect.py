"""`tensorsmith inspect`"""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from tensorsmith.base.text import figure, printable, shortened, without_secrets
from tensorsmith.base.units import counted, format_size
from tensorsmith.cli.folding import fold
from tensorsmith.cli.options import Parser, keywords
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import print_json, print_table, section, table
from tensorsmith.commands.listing import Listing, Traits

_STATISTICS = ("min", "max", "mean", "std", "zeros", "nan", "inf")

Entry = dict[str, Any]


def add_arguments(parser: Parser) -> None:
    parser.add_source()
    parser.add_reading()
    parser.add_flag("--json", "print JSON")
    parser.add_flag("--hash", "add each tensor's SHA-256, which reads all the data")
    parser.add_flag("--stats", "add each tensor's range, mean, deviation and counts of zeros, NaN and infinity")
    parser.add_flag("--unfold", "show each repeated layer, and all metadata")
    parser.add_options(["threads"])
    parser.add_examples("model.pt", "model-folder/ --include '*.attn.*' --unfold", "model.safetensors --json --hash")


def run(options: Namespace) -> int:
    with progress_bar("Reading") as progress:
        listing = Listing.of(**keywords(options, without=("json", "unfold")), progress=progress)
    if options.json:
        print_json(listing.outline(), listing.entries())
    else:
        _print(without_secrets(options.source), listing, unfold=options.unfold)
    return 0


def _quantization(found: Entry) -> str:
    bits = found["bits_per_weight"]
    return f"{found['scheme']} of {found['shape']}, {bits:.3g} bits a weight" if bits else str(found["scheme"])


def _row(entry: Entry, count: int | None, statistics: Sequence[str]) -> list[str]:
    remarks = (
        entry.get("sha256"),
        entry.get("unreadable"),
        _quantization(entry["quantization"]) if "quantization" in entry else entry.get("stored_as"),
        entry.get("overflows_float16") and "overflows float16",
    )
    figures = [] if count is None else [f"{count:,}"]
    figures.append(format_size(entry["nbytes"] * (count or 1)))
    figures += [figure(entry.get(key)) for key in statistics]
    return [entry["name"], entry["dtype"], str(entry["shape"]), *figures, "  ".join(filter(None, remarks))]


def _print_tensors(listing: Listing, unfold: bool) -> None:
    statistics = _STATISTICS if listing.has_statistics else ()
    is_each_shown = unfold or listing.has_hashes or listing.has_statistics
    folds = [] if is_each_shown else fold(zip(listing.checkpoint, listing.traits, strict=True))
    is_folded = any(each.members > 1 for each in folds)
    header = ["name", "dtype", "shape", *(["count"] if is_folded else []), "size", *statistics]
    header.append("sha256" if listing.has_hashes else "")

    def rows() -> Iterator[list[str]]:
        yield header
        if is_folded:
            yield from (_row({"name": name, **traits.as_dict()}, members, ()) for name, traits, members in folds)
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


def _print(source: str, listing: Listing, *, unfold: bool) -> None:
    outline, count = listing.outline(), len(listing.checkpoint)
    size = format_size(sum(each.count * each.example.nbytes for each in listing.distinct))
    print(f"{printable(source)}: {outline['format']}, {counted(count, 'tensor')}, {size}")
    if count:
        print()
        _print_tensors(listing, unfold)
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
