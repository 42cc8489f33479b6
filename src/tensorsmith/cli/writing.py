"""The arguments and the report of the commands that write a checkpoint."""

import time
from argparse import Namespace
from collections.abc import Callable

from tensorsmith.base.text import printable, without_secrets
from tensorsmith.base.units import counted, format_size
from tensorsmith.cli.options import Parser, keywords
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import table
from tensorsmith.commands.convert import Conversion, PlannedTensor
from tensorsmith.formats import BUILT_IN


def add_destination(parser: Parser) -> None:
    extensions = " ".join(format.extensions[0] for format in BUILT_IN if format.extensions)
    help = f"a file ({extensions}), or with a final / a Hugging Face model folder"
    parser.add_argument("destination", metavar="DST", help=help)


def add_overflow(parser: Parser) -> None:
    parser.add_argument(
        "--overflow",
        type=str.lower,
        choices=("error", "saturate", "ieee"),
        default="error",
        help="what to do with a value too large for its dtype: stop (default), clamp, or allow infinity",
    )


def add_writing(parser: Parser) -> None:
    parser.add_pairs(
        "--metadata", "KEY[:TYPE]=VALUE", "set a metadata entry; TYPE is for GGUF, such as uint32 or string[]"
    )
    parser.add_argument("--format", metavar="F", help="the output format, if DST's extension doesn't tell")
    parser.add_argument("--byte-order", type=str.lower, choices=("little", "big"), default="little", help="for HDF5")
    parser.add_argument(
        "--max-shard-size", metavar="SIZE", help="the most tensor data in a folder's file (default: 5GB)"
    )
    parser.add_flag("--dry-run", "check and show the plan, but write nothing")
    parser.add_flag("--verify", "read the output back, and compare it, before publishing it")
    parser.add_flag("--force", "replace existing output")
    parser.add_threads()


def _plan_row(tensor: PlannedTensor) -> list[str]:
    others = f" and {len(tensor.files) - 1} more" if len(tensor.files) > 1 else ""
    described = [str(tensor.name), tensor.dtype, str(list(tensor.shape)), format_size(tensor.nbytes)]
    return [*described, "".join(tensor.files[:1]) + others, ", ".join(tensor.steps) or "copied"]


def run_writing(job: Callable[..., Conversion], options: Namespace) -> int:
    started, options.metadata = time.monotonic(), dict(options.metadata)
    with progress_bar("Writing") as progress:
        result = job(**keywords(options), progress=progress)
    files = f" in {len(result.files)} files" if len(result.files) > 1 else ""
    place = without_secrets(options.destination)
    what = f"{counted(len(result.tensors), 'tensor')} to {place} ({format_size(result.nbytes)}{files})"
    if options.dry_run:
        header = ("name", "dtype", "shape", "size", "from", "steps")
        print(table([header, *map(_plan_row, result.plan)], "<<<><<"), end="\n\n")
        print(table(([str(path), format_size(size)] for path, size in result.files.items()), "<>"))
    summary = f"Would write {what}" if options.dry_run else f"Wrote {what} in {time.monotonic() - started:.2f} s"
    print(printable(summary + (f"; left out {'; '.join(result.left_out)}" if result.left_out else "")))
    return 0
