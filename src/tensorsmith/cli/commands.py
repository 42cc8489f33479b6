"""One function a command. Each calls the public function of the same name, and prints its result."""

import time
from typing import Annotated

import typer
from typer import Argument, Option

import tensorsmith as ts
from tensorsmith.cli.options import Exclude, Include, Json, Root, Source, Threads, pairs
from tensorsmith.cli.progress import progress_bar
from tensorsmith.cli.text import print_json, printable, table
from tensorsmith.core.cast import as_overflow
from tensorsmith.engines import kernels
from tensorsmith.units import counted, format_size

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorsmith {ts.__version__} ({kernels.instruction_set()})")
        raise typer.Exit


@app.callback()
def tensorsmith(
    version: Annotated[
        bool,
        Option(
            "--version", callback=_print_version, is_eager=True, help="Show the version and instruction set."
        ),
    ] = False,
) -> None:
    """Inspect and convert model checkpoints, without PyTorch and without running their code."""


@app.command(epilog="Example: tensorsmith inspect model.pt --include '*.attn.*'")
def inspect(
    source: Source,
    root: Root = None,
    include: Include = None,
    exclude: Exclude = None,
    as_json: Json = False,
    hash: Annotated[
        bool, Option("--hash", help="Add each tensor's SHA-256, which reads all the data.")
    ] = False,
    unfold: Annotated[bool, Option("--unfold", help="Show each layer and all metadata.")] = False,
    threads: Threads = None,
) -> None:
    """List a checkpoint's tensors and metadata."""
    with progress_bar("Reading") as progress:
        description = ts.inspect(
            source,
            root=root,
            include=include or (),
            exclude=exclude or (),
            hash=hash,
            threads=threads,
            progress=progress,
        )
    if as_json:
        print_json(description)
    else:
        from tensorsmith.cli import listing

        print(listing.render(source, description, unfold=unfold))


@app.command(epilog="Example: tensorsmith convert last.ckpt model.safetensors --root state_dict --dtype bf16")
def convert(
    source: Source,
    destination: Annotated[
        str,
        Argument(
            metavar="DST", help="A file, or with a final / a Hugging Face model folder.", show_default=False
        ),
    ],
    root: Root = None,
    include: Include = None,
    exclude: Exclude = None,
    dtype: Annotated[
        str | None, Option(metavar="T", help="Cast floating-point tensors, to bfloat16 for example.")
    ] = None,
    overflow: Annotated[
        str, Option(metavar="error|saturate|ieee", help="What to do with a value too large for --dtype.")
    ] = "error",
    metadata: Annotated[
        list[str] | None, Option(metavar="K=V", help="Add a metadata entry. Repeatable.")
    ] = None,
    format: Annotated[
        str | None, Option(metavar="F", help="The output format, if DST's name doesn't tell.")
    ] = None,
    max_shard_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="The most tensor data in one file of a folder. The default is 5GB."),
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and show the plan, but write nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Replace existing output.")] = False,
    threads: Threads = None,
) -> None:
    """Write a checkpoint in another format or dtype."""
    started = time.monotonic()
    with progress_bar("Converting") as progress:
        result = ts.convert(
            source,
            destination,
            root=root,
            include=include or (),
            exclude=exclude or (),
            dtype=dtype,
            overflow=as_overflow(overflow),
            metadata=dict(pairs("--metadata", "KEY=VALUE", metadata)),
            format=format,
            max_shard_size=max_shard_size,
            dry_run=dry_run,
            force=force,
            threads=threads,
            progress=progress,
        )
    if dry_run:
        print(table(([str(path), format_size(size)] for path, size in result.files.items()), "<>"))
    files = f" in {len(result.files)} files" if len(result.files) > 1 else ""
    what = f"{counted(len(result.tensors), 'tensor')} to {destination} ({format_size(result.nbytes)}{files})"
    summary = f"Would write {what}" if dry_run else f"Wrote {what} in {time.monotonic() - started:.2f} s"
    print(printable(summary + (f"; left out {'; '.join(result.left_out)}" if result.left_out else "")))
