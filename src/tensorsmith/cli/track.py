"""`tensorsmith track`"""

from argparse import Namespace
from collections.abc import Iterator
from itertools import groupby

import tensorsmith as ts
from tensorsmith.base.text import printable
from tensorsmith.base.units import counted
from tensorsmith.cli.options import Parser, keywords
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import print_json, print_table, section
from tensorsmith.commands.track.report import COLUMNS, Run, curves_of, outline_of
from tensorsmith.jobs.options import Choosing, Selecting, declared

_ALIKE_SHOWN = 5  # of one kind at one checkpoint


def add_arguments(parser: Parser) -> None:
    parser.add_argument("source", metavar="RUN", nargs="+", help="a run's folder, or its checkpoints")
    parser.add_flag("--json", "print JSON, with every tensor's curves")
    parser.add_argument("--html", metavar="OUT", help="also write a page with a map of layers by steps, and the curves")
    parser.add_flag("--force", "replace an existing page")
    parser.add_flag("--all", "list every finding, not only the first few that are alike")
    parser.add_options(["threads"])
    parser.add_reading(declared(Choosing, Selecting))
    parser.add_examples("run/", "base/ run/ --html run.html", "run/*.ckpt --root state_dict --exclude 'encoder.*'")


def _rows(run: Run, *, show_all: bool) -> Iterator[list[str]]:
    yield list(COLUMNS)
    for (checkpoint, kind), group in groupby(run.findings, lambda each: (each.checkpoint, each.kind)):
        alike = list(group)
        shown = alike if show_all or len(alike) <= _ALIKE_SHOWN + 1 else alike[:_ALIKE_SHOWN]
        yield from (each.cells() for each in shown)
        if rest := len(alike) - len(shown):
            yield [checkpoint, kind, f"and {counted(rest, 'more tensor')}", "", "--all shows them"]


def run(options: Namespace) -> int:
    with progress_bar("Following") as progress:
        report = ts.track(**keywords(options, without=("json", "all")), progress=progress)
    if options.json:
        print_json(outline_of(report), curves_of(report))
    else:
        print(printable(report.verdict))
        if report.findings:
            print()
            print_table(lambda: _rows(report, show_all=options.all), "<<<<<")
        for text in section("Left out", [[note] for note in report.left_out], None):
            print(f"\n{text}")
    return 0 if report.ok else 1
