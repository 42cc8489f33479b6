"""Looking at one tensor: some of its values, and how all of them are spread."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Unpack

from tensorsmith.base import indexing
from tensorsmith.base.layout import Shape
from tensorsmith.base.passes import Progress
from tensorsmith.base.scope import Scope
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.opening import opened
from tensorsmith.jobs.options import Reading
from tensorsmith.jobs.spec import JobSpec, each_source
from tensorsmith.sources.deferred import widened
from tensorsmith.sources.view import require_readable
from tensorsmith.storage.places import PathLike
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.statistics import histogram, summarize
from tensorsmith.transforms.checks import refuse_expansion

_BINS = 96


@dataclass(frozen=True)
class Preview:
    """Of the slice, if one was given. `counts` are of equal bins from `stats["min"]` to `stats["max"]`."""

    title: str
    shape: Shape
    text: str
    stats: dict[str, Any]
    counts: list[int]


def parse_index(text: str) -> indexing.Index:
    """NumPy's notation, such as `0:4, ::2, -1`, with or without its brackets."""

    def part(piece: str) -> indexing.IndexPart:
        if piece in ("...", "None"):
            return ... if piece == "..." else None
        if ":" not in piece:
            return int(piece)
        return slice(*(int(bound) if bound.strip() else None for bound in piece.split(":")))

    inside = text.strip().removeprefix("[").removesuffix("]").strip().removesuffix(",")
    try:
        return tuple(part(piece.strip()) for piece in inside.split(",")) if inside else ()
    except (ValueError, TypeError):
        raise ArgumentError(f"{text!r} is not a slice. Write it as in NumPy, like '0:4, :8'.") from None


def _about_codes(tensor: Tensor) -> str:
    part = tensor.source.part
    return f". These are {part.scheme.label} codes; --dequantize shows the weight" if part and part.is_codes else ""


@taking(Reading)
def show(
    source: PathLike,
    name: str,
    *,
    slice: str | None = None,
    plot: PathLike | None = None,
    force: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[Reading],
) -> Preview:
    """`plot` is a picture to write, which replaces an existing file only with `force`."""
    executor, index = Executor(threads, progress), parse_index(slice or "")
    picture = None
    if plot is not None:
        from tensorsmith.commands.plot import Picture

        picture = Picture(plot, force=force)
    with Scope() as scope:
        checkpoint = opened(JobSpec.of(each_source(source), reading), scope)
        whole = checkpoint[name]
        require_readable(whole)
        tensor = widened(whole)[index]
        refuse_expansion(checkpoint, [tensor])
        executor.expect(tensor.nbytes * (3 if picture else 2))
        (summary,) = summarize([tensor], executor)
        part = f", slice [{slice.strip().strip('[]')}] of shape {list(tensor.shape)}" if slice else ""
        preview = Preview(
            f"{name}: {whole.dtype} {list(whole.shape)}{part}{_about_codes(whole)}",
            tensor.shape,
            str(tensor),
            summary.as_dict(tensor),
            histogram(tensor, summary, _BINS, executor),
        )
        if picture:
            picture.draw(tensor, preview.title, summary, preview.counts, executor)
    return preview
