"""The arguments and the report of the commands that write a checkpoint."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice

from tensorsmith.base.text import printable, without_secrets
from tensorsmith.base.units import counted, format_size
from tensorsmith.cli.options import Parser, keywords
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import print_table, table
from tensorsmith.errors import MissingFileError, OutputExistsError, StorageError, some_of
from tensorsmith.formats import BUILT_IN
from tensorsmith.jobs.options import declared
from tensorsmith.output.report import Conversion, PlannedTensor

_FILES_NAMED = 12
_ERRORS_SHOWN = 5
# The options of the commands that change a model, as their help groups them.
_TASKS = {
    "choosing tensors": ("variant", "root", "include", "exclude", "last_wins"),
    "renaming and rearranging": ("rename", "permute", "densify", "dedupe"),
    "merging an adapter": ("lora", "lora_scale"),
    "casting and quantising": ("dtype", "quantize", "dequantize", "keep_dtype", "overflow"),
    "for llama.cpp, and back": ("target", "imatrix", "tensor_type"),
    "editing the config and metadata": ("config", "metadata", "drop_metadata"),
    "the output's form": ("format", "max_shard_size", "keep_nesting", "byte_order"),
    "running": ("dry_run", "verify", "force", "threads", "resume", "scheduler"),
}


def add_destination(parser: Parser) -> None:
    extensions = " ".join(format.extensions[0] for format in BUILT_IN if format.extensions)
    help = f"a file ({extensions}), or with a final / a Hugging Face model folder"
    parser.add_argument("destination", metavar="DST", help=help)


def add_by_task(parser: Parser, group: type) -> None:
    """The options of a group in `jobs/options.py`, each under its task."""
    wanted = declared(group)
    for task, names in _TASKS.items():
        parser.add_options([name for name in names if name in wanted], task)


def _plan_row(tensor: PlannedTensor) -> list[str]:
    others = f" and {len(tensor.files) - 1} more" if len(tensor.files) > 1 else ""
    described = [str(tensor.name), tensor.dtype, str(list(tensor.shape)), format_size(tensor.nbytes)]
    return [*described, "".join(tensor.files[:1]) + others, ", ".join(tensor.steps) or "copied"]


def _print_plan(result: Conversion) -> None:
    header = ("name", "dtype", "shape", "size", "from", "steps")
    print_table(lambda: chain([header], map(_plan_row, result.plan)), "<<<><<")
    print()
    print(table(([str(path), format_size(size)] for path, size in result.files.items()), "<>"))


def _print_errors(errors: Mapping[str, float]) -> None:
    if errors:
        median = list(errors.values())[len(errors) // 2]
        print(f"Quantised {counted(len(errors), 'weight')}. Relative error: median {100 * median:.3g}%, and worst")
        worst = islice(errors.items(), _ERRORS_SHOWN)
        print(table(([name, f"{100 * error:.3g}%"] for name, error in worst), "<>", "  "))


def _file_lines(result: Conversion, *, is_dry_run: bool) -> Iterator[str]:
    """A dry run names every file, and a summary the first few."""
    verbs = ("Would copy", "Would replace") if is_dry_run else ("Copied", "Replaced")
    for verb, names in zip(verbs, (result.copied, result.replaced), strict=True):
        if names:
            yield f"{verb} {some_of(names, len(names) if is_dry_run else _FILES_NAMED)}"


@contextmanager
def suspecting_shifted_arguments(sources: Sequence[str], output: str, *, is_likely: bool = False) -> Iterator[None]:
    """A forgotten DST or an unquoted glob shifts the arguments, and --force would then replace a source."""
    try:
        yield
    except StorageError as error:
        is_about_a_name = isinstance(error, OutputExistsError | MissingFileError)
        if not (is_about_a_name and (len(sources) > 1 or is_likely)):
            raise
        listing, output = some_of(list(map(without_secrets, sources))), without_secrets(output)
        raise StorageError(
            f"{str(error).rstrip('.')}. But check first: the sources are {listing}, and the last argument, {output!r}, "
            f"is the output. A glob needs quotes, and a flag of its own."
        ) from error


def _first_part(result: Conversion) -> str | None:
    """If the output is llama.cpp's split files."""
    first = str(next(iter(result.files)))
    return first if len(result.files) > 1 and first.endswith(f"-00001-of-{len(result.files):05}.gguf") else None


def run_writing(command: Callable[..., Conversion], options: Namespace) -> int:
    started = time.monotonic()
    with progress_bar("Writing") as progress:
        result = command(**keywords(options), progress=progress)
    files = f" in {len(result.files)} files" if len(result.files) > 1 else ""
    first_part = _first_part(result)
    place = without_secrets(first_part or options.destination)
    files += ", of which this is the one to load" if first_part else ""
    what = f"{counted(len(result.tensors), 'tensor')} to {place} ({format_size(result.nbytes)}{files})"
    if options.dry_run:
        _print_plan(result)
    summary = f"Would write {what}" if options.dry_run else f"Wrote {what} in {time.monotonic() - started:.2f} s"
    summary += f"; left out {'; '.join(result.left_out)}" if result.left_out else ""
    _print_errors(result.relative_errors)
    for line in (*_file_lines(result, is_dry_run=options.dry_run), summary):
        print(printable(line))
    return 0
