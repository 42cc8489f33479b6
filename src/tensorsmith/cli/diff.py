"""`tensorsmith diff`"""

from argparse import Namespace
from dataclasses import replace

import tensorsmith as ts
from tensorsmith.base.text import shortened
from tensorsmith.cli.options import SELECTION, Parser, keywords
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import print_json, section, table
from tensorsmith.commands.diff.report import COLUMNS, Diff, as_dict, outline_of

_WORST_SHOWN = 20


def add_arguments(parser: Parser) -> None:
    parser.add_source("a", "A")
    parser.add_source("b", "B")
    parser.add_argument("--rtol", metavar="R", type=float, default=0.0, help="match if |a - b| <= atol + rtol * |b|")
    parser.add_argument("--atol", metavar="A", type=float, default=0.0, help="both default to 0, which is exact")
    parser.add_flag("--json", "print JSON")
    parser.add_argument("--html", metavar="OUT", help="also write a page with a map of the errors")
    parser.add_flag("--force", "replace an existing page")
    parser.add_flag("--all", "list every tensor that isn't identical, not only the worst")
    parser.add_options(["threads", "scheduler"])
    parser.add_reading(("variant", "dequantize", *SELECTION, "rename", "target"))
    for side in "ab":
        parser.add_options((*SELECTION, "rename", "permute"), f"for {side.upper()} alone", side)
    parser.add_examples(
        "model.pt model.safetensors",
        "base/ tuned/ --rtol 1e-2 --html report.html",
        "base/ q4.gguf --dequantize --target transformers",
        r"last.ckpt model/ --root-a state_dict --rename-a '^module\.='",
    )


def _quoted(value: str | None) -> str:
    return "nothing" if value is None else shortened(repr(value), 50)


def _render(report: Diff, show_all: bool) -> str:
    changed = [each for each in report.tensors if each.status != "equal" or each.dtype_a != each.dtype_b]
    changed = replace(report, tensors=tuple(changed)).worst_first()
    shown = changed if show_all else changed[:_WORST_SHOWN]
    flag = None if show_all else "--all"
    metadata = [[key, " against ".join(map(_quoted, values))] for key, values in report.metadata.items()]
    parts = [report.verdict]
    if shown:
        rest = f"\nand {len(changed) - len(shown):,} more; --all shows them" if len(shown) < len(changed) else ""
        parts.append(table([COLUMNS, *(each.cells() for each in shown)], "<<>><>>>><") + rest)
    parts += section("Hints", [[hint] for hint in report.hints], flag)
    parts += section("Only in A", [[name] for name in report.only_in_a], flag)
    parts += section("Only in B", [[name] for name in report.only_in_b], flag)
    parts += section("Left out", [[note] for note in report.left_out], flag)
    parts += section("Metadata, which doesn't count as a difference", metadata, flag)
    return "\n\n".join(parts)


def run(options: Namespace) -> int:
    with progress_bar("Comparing") as progress:
        report = ts.diff(**keywords(options, without=("json", "all")), progress=progress)
    if options.json:
        print_json(outline_of(report), map(as_dict, report.tensors))
    else:
        print(_render(report, options.all))
    return 0 if report.equal else 1
