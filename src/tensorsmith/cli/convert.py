"""`tensorsmith convert`"""

from argparse import Namespace

import tensorsmith as ts
from tensorsmith.cli.options import Parser
from tensorsmith.cli.writing import add_destination, add_overflow, add_writing, run_writing


def add_arguments(parser: Parser) -> None:
    parser.add_source(nargs="+")
    add_destination(parser)
    parser.add_reading()
    parser.add_flag("--last-wins", "let a later SRC replace a tensor of an earlier one")
    parser.add_argument("--dtype", metavar="T", help="cast the floating-point tensors, to bfloat16 for example")
    parser.add_argument(
        "--quantize", metavar="q8_0|q4_0", help="for GGUF: quantise the matrices whose rows are whole blocks"
    )
    parser.add_argument(
        "--keep-dtype",
        metavar="GLOB",
        action="append",
        default=[],
        help="exempt names from --dtype and --quantize; repeatable",
    )
    add_overflow(parser)
    parser.add_flag("--dedupe", "write tied tensors once, and record the other names in the metadata")
    add_writing(parser)
    parser.add_scheduler()
    parser.add_flag("--resume", "keep the shards that an interrupted run finished, and leave this run's if it fails")
    parser.add_examples(
        "model.pt model.safetensors --dtype bfloat16",
        "last.ckpt model.safetensors --root state_dict --exclude '*.ema.*'",
        "old-model/ new-model/ --max-shard-size 2GB",
    )


def run(options: Namespace) -> int:
    return run_writing(ts.convert, options)
