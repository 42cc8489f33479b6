"""`tensorsmith merge`"""

from argparse import Namespace

import tensorsmith as ts
from tensorsmith.cli.options import Parser
from tensorsmith.cli.writing import add_by_task, add_destination, run_writing, suspecting_shifted_arguments
from tensorsmith.jobs.options import Merging
from tensorsmith.transforms.merge.methods import METHODS


def add_arguments(parser: Parser) -> None:
    parser.add_source("sources", nargs="*")
    add_destination(parser)
    group = parser.add_argument_group("merging")
    group.add_argument("--method", metavar="NAME", help=f"{', '.join(METHODS)} (default: linear)")
    group.add_argument(
        "--weights", metavar="X,Y", action="append", help="one for all models, or one for each (default: 1)"
    )
    group.add_argument("--base", metavar="SRC", help="the model that the others were tuned from")
    group.add_argument("--density", metavar="X,Y", action="append", help="the fraction of each one's changes to keep")
    group.add_argument(
        "--recipe", metavar="FILE", help="mergekit's YAML, in place of the sources and the options above"
    )
    group.add_argument("--seed", metavar="N", type=int, help="for DARE's random masks (default: 0)")
    add_by_task(parser, Merging)
    parser.usage = "%(prog)s (SRC SRC ... | --recipe FILE) DST [options]"
    parser.add_examples(
        "run/checkpoint-* mean/",
        "a.safetensors b.pt mix.safetensors --weights 0.7,0.3",
        "code/ maths/ both/ --method ties --base base/ --density 0.5",
        "--recipe merge.yml merged/ --quantize fp8",
    )


def run(options: Namespace) -> int:
    with suspecting_shifted_arguments(options.sources, options.destination, is_likely=bool(options.base)):
        return run_writing(ts.merge, options)
