"""`tensorsmith convert`"""

from argparse import Namespace

import tensorsmith as ts
from tensorsmith.base.text import without_secrets
from tensorsmith.cli.options import Parser
from tensorsmith.cli.writing import add_destination, add_overflow, add_writing, run_writing
from tensorsmith.errors import OutputExistsError, StorageError, some_of


def add_arguments(parser: Parser) -> None:
    parser.add_source(nargs="+")
    add_destination(parser)
    parser.add_reading()
    parser.add_flag("--last-wins", "let a later SRC replace a tensor of an earlier one")
    parser.add_argument(
        "--dtype",
        metavar="T",
        help="cast the floating-point tensors: bf16, fp16, fp32, fp64, float8_e4m3fn, float8_e5m2 and others",
    )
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
    parser.add_argument(
        "--drop-metadata", metavar="GLOB", action="append", default=[], help="leave out matching metadata; repeatable"
    )
    add_writing(parser)
    parser.add_scheduler()
    parser.add_flag("--resume", "keep the shards that an interrupted run finished, and leave this run's if it fails")
    parser.add_examples(
        "model.pt model.safetensors --dtype bfloat16",
        "last.ckpt model.safetensors --root state_dict --exclude '*.ema.*'",
        "old-model/ new-model/ --max-shard-size 2GB",
    )


def run(options: Namespace) -> int:
    try:
        return run_writing(ts.convert, options)
    except StorageError as error:
        # A forgotten DST or an unquoted glob shifts the arguments, and --force would then replace a source.
        is_about_a_name = isinstance(error, OutputExistsError) or isinstance(error.__cause__, FileNotFoundError)
        if not (is_about_a_name and (len(options.source) > 1 or options.last_wins)):
            raise
        sources, output = some_of(list(map(without_secrets, options.source))), without_secrets(options.destination)
        raise StorageError(
            f"{str(error).rstrip('.')}. But check first: the sources are {sources}, and the last argument, {output!r}, "
            f"is the output. A glob needs quotes, and a flag of its own."
        ) from error
