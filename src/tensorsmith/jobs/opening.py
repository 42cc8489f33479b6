"""Opening a checkpoint: tell its format, read its index, select, and check what is selected."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias, TypedDict, Unpack

from tensorsmith.base import limits
from tensorsmith.base.scope import Scope, closing_on_error
from tensorsmith.core.checkpoint import Checkpoint, Origin, files_in
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.errors import ArgumentError, FormatError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.jobs.keywords import checking_keywords
from tensorsmith.models import reading
from tensorsmith.sources.source import Broken
from tensorsmith.storage.places import PathLike, as_place
from tensorsmith.transforms import tensors as transforms
from tensorsmith.transforms.select import Patterns, as_list, filtered, idle_excludes, require_matches, subtree
from tensorsmith.transforms.tensors import Permutations, Renames

Sources: TypeAlias = "PathLike | Sequence[PathLike]"


def each_source(sources: Sources) -> list[PathLike]:
    return list(sources) if isinstance(sources, Sequence) and not isinstance(sources, str | bytes) else [sources]


def file_versions(owner: Checkpoint | Scope) -> list[tuple[int, str]]:
    return [(file.size, file.version) for file in files_in(owner)]


def as_checkpoint(tensors: Mapping[str, object]) -> Checkpoint:
    if isinstance(tensors, Checkpoint):
        return tensors
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"expected a mapping of names to tensors, not {type(tensors).__name__}")
    for name in tensors:
        if not isinstance(name, str):
            raise ArgumentError(f"a tensor's name must be text, not {name!r}")
    return Checkpoint(((name, _as_tensor(name, value)) for name, value in tensors.items()), {}, Origin(), Scope())


def _as_tensor(name: str, value: object) -> Tensor:
    from tensorsmith.exchange.intake import as_view

    try:
        return as_tensor(as_view(value))
    except ArgumentError as error:
        raise ArgumentError(f"{name!r} is not a tensor: {error}") from error


def read_unchecked(path: PathLike, scope: Scope) -> Checkpoint:
    """All that the file lists, broken entries included."""
    return reading.read(Input(as_place(path), scope))


class Reading(TypedDict, total=False):
    """The options of `open`, which `inspect`, `show`, `convert` and `Manager.load` take too."""

    dequantize: bool
    densify: bool
    root: str | None
    include: Patterns
    exclude: Patterns
    rename: Renames
    permute: Permutations
    last_wins: bool


def decoded(
    checkpoint: Checkpoint, *, dequantize: bool, densify: bool = False, others: Sequence[Checkpoint] = ()
) -> Checkpoint:
    """This comes before selection, since a filter for a weight seldom matches its scales."""
    for tensor in checkpoint.values() if densify else ():
        if tensor.source.tag == "sparse":  # it reads as dense already; this allows writing it so
            tensor.source.tag = None
    if dequantize or any(tensor.dtype.name.startswith("float8") for tensor in checkpoint.values()):
        from tensorsmith.quantization import decoding as schemes

        schemes.tag_scaled(checkpoint, {name for each in (checkpoint, *others) for name in each})
        return schemes.dequantize(checkpoint) if dequantize else checkpoint
    return checkpoint


def prepared(
    sources: Sources,
    scope: Scope,
    *,
    dequantize: bool = False,
    densify: bool = False,
    root: str | None = None,
    include: Patterns = (),
    exclude: Patterns = (),
    rename: Renames = (),
    permute: Permutations = (),
    last_wins: bool = False,
) -> Checkpoint:
    """What `open` gives, but with its broken entries listed instead of refused."""
    paths = each_source(sources)
    if not paths:
        raise ArgumentError("there is no source to read")
    wholes = [read_unchecked(path, scope) for path in paths]
    trees = [subtree(decoded(whole, dequantize=dequantize, densify=densify, others=wholes), root) for whole in wholes]
    include, exclude, rename = as_list(include), as_list(exclude), transforms.as_rules(rename)
    names = [name for tree in trees for name in tree]
    require_matches(names, "--include", include, trees[0].where if len(trees) == 1 else "")
    parts = [filtered(tree, include, exclude) for tree in trees]
    merged = transforms.merge([transforms.rename(part, rename) for part in parts], last_wins=last_wins)
    if idle := idle_excludes(names, exclude) + transforms.idle_rules([name for part in parts for name in part], rename):
        merged = merged.derive(notes=idle)
    return transforms.permute(merged, permute)


@checking_keywords(Reading)
def open(source: Sources, **options: Unpack[Reading]) -> Checkpoint:
    """Open a file, a folder or an index, or several as one, reading only metadata.

    The options apply in this order. `dequantize` and `densify` decode quantised and sparse tensors.
    `root` keeps one subtree and drops its prefix. The globs `include` and `exclude` filter by name.
    `rename` takes rules like "REGEX=NEW". With `last_wins`, a later source may replace a name.
    `permute` takes rules like "GLOB=1,0".
    """
    with closing_on_error(Scope()) as scope:
        checkpoint = prepared(source, scope, **options)
        refuse_unreadable(checkpoint, only_broken=True)
        return checkpoint


def refuse_expansion(checkpoint: Checkpoint, tensors: Iterable[Tensor] | None = None) -> None:
    """Zero strides, sparsity and shared references let a tiny file describe more data than can ever be read."""
    if on_disk := sum(file.size for file in files_in(checkpoint)):
        nbytes = sum(
            each.nbytes for each in (checkpoint.values() if tensors is None else tensors) if not each.source.problem
        )
        limits.check_expansion(nbytes, on_disk, checkpoint.origin.path)


def refuse_unreadable(checkpoint: Checkpoint, *, only_broken: bool = False) -> None:
    problems = {
        name: problem
        for name, tensor in checkpoint.items()
        if (problem := tensor.source.problem) and (isinstance(tensor.source, Broken) or not only_broken)
    }
    if not problems:
        if not only_broken:
            refuse_expansion(checkpoint)
        return
    name, *others = problems
    message = f"{checkpoint.where}{name!r} can't be read: {problems[name]}."
    if others:
        message += f" Nor can {some_of(others)}."
    raise FormatError(f"{message} To go on without {'them' if others else 'it'}, use --exclude.")
