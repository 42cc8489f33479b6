"""`tensorsmith verify`"""

from argparse import Namespace

import tensorsmith as ts
from tensorsmith.cli.options import SELECTION, Parser, keywords
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import print_json, table


def add_arguments(parser: Parser) -> None:
    parser.add_source(nargs="+")
    parser.add_reading(SELECTION)
    parser.add_flag("--json", "print JSON")
    parser.add_options(["threads"])
    parser.add_examples("model.pt", "training-run/", "*.safetensors", "model-folder/ --exclude '*.causal_mask'")


def run(options: Namespace) -> int:
    with progress_bar("Verifying") as progress:
        report = ts.verify(**keywords(options, without=("json",)), progress=progress)
    if options.json:
        print_json(report.to_dict())
    else:
        print(f"{report.verdict}\n{table(report.rows(), '<<<', '  ')}".rstrip())
    return 0 if report.ok else 1
