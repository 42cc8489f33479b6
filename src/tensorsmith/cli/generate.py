"""`tensorsmith generate`"""

from argparse import Namespace

import tensorsmith as ts
from tensorsmith.cli.options import Parser
from tensorsmith.cli.writing import add_by_task, add_destination, run_writing
from tensorsmith.jobs.options import Writing


def add_arguments(parser: Parser) -> None:
    add_destination(parser)
    parser.add_argument(
        "--tensor", dest="tensors", metavar="NAME=2x3x4[:DTYPE]", action="append", default=[], help="repeatable"
    )
    parser.add_argument("--like", metavar="MODEL", help="take names, shapes and dtypes from a checkpoint")
    parser.add_argument(
        "--dtype", metavar="T", default="float32", help="for a --tensor that names none (default: float32)"
    )
    parser.add_argument(
        "--fill",
        default="ramp",
        help="ramp[:START,STEP] (default), zeros, ones, uniform[:LOW,HIGH], normal[:MEAN,STD] or bernoulli[:P]",
    )
    parser.add_argument(
        "--seed", metavar="N", type=int, default=0, help="the same seed gives the same bytes (default: 0)"
    )
    parser.add_options(["overflow", "permute"])
    add_by_task(parser, Writing)
    parser.add_examples(
        "input.npy --tensor x=1x3x224x224", "random.safetensors --like model.pt --fill normal:0,0.02 --seed 1"
    )


def run(options: Namespace) -> int:
    return run_writing(ts.generate, options)
