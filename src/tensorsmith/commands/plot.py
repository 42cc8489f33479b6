"""A heat map and a histogram of one tensor. The map is reduced as the tensor streams by."""

from __future__ import annotations

import io
import threading
from math import prod
from typing import TYPE_CHECKING, Any

from tensorsmith.base.extras import require
from tensorsmith.base.layout import boxes_of_range
from tensorsmith.base.text import printable, shortened
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import ArgumentError
from tensorsmith.publishing.document import Document
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.storage.places import PathLike
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.reading import chunk_of
from tensorsmith.streaming.statistics import Summary

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MOST_CELLS = 256  # along each side
_KINDS = ("png", "svg", "pdf", "jpg", "jpeg")


def _as_matrix(tensor: Tensor) -> tuple[int, int]:
    """The first axis against all the others, as a layer's outputs are against its inputs."""
    lengths = [length for length in tensor.shape if length != 1]
    return (lengths[0], prod(lengths[1:])) if len(lengths) > 1 else (1, tensor.size)


def _cells_under(start: int, length: int, block: int) -> tuple[slice, list[int]]:
    """Along one axis: the cells that a range of elements touches, and where in that range each begins."""
    first, last = start // block, (start + length - 1) // block
    return slice(first, last + 1), [max(0, cell * block - start) for cell in range(first, last + 1)]


def heat_map(tensor: Tensor, executor: Executor) -> NDArray[Any]:
    """Each cell has the value of largest magnitude in its block, so that an outlier or a NaN stays visible."""
    import numpy

    is_complex = tensor.dtype.kind == "complex"
    values = deferred_cast(tensor, DTYPES["complex64" if is_complex else "float32"], "saturate")
    shape = _as_matrix(tensor)
    blocks = [-(-length // _MOST_CELLS) for length in shape]
    cells = [-(-length // block) for length, block in zip(shape, blocks, strict=True)]
    highest, lowest, lock = numpy.full(cells, -numpy.inf), numpy.full(cells, numpy.inf), threading.Lock()

    def reduce(_: int, start: int, stop: int) -> None:
        with chunk_of(values, start, stop) as chunk:
            left: NDArray[Any] = numpy.frombuffer(chunk, values.dtype.numpy())
            for corner, extent in boxes_of_range(shape, start, stop):
                box, left = left[: prod(extent)].reshape(extent), left[prod(extent) :]
                (row_cells, rows), (column_cells, columns) = map(_cells_under, corner, extent, blocks)
                place = row_cells, column_cells
                for extreme, totals in ((numpy.maximum, highest), (numpy.minimum, lowest)):
                    reduced = extreme.reduceat(extreme.reduceat(abs(box) if is_complex else box, columns, 1), rows, 0)
                    with lock:
                        totals[place] = extreme(totals[place], reduced)

    executor.run([(values,)], reduce)
    return numpy.where(highest >= -lowest, highest, lowest)


class Picture:
    """Made before any reading, so that a wrong name or a missing library is an error at once."""

    def __init__(self, path: PathLike, *, force: bool) -> None:
        self._document = Document(path, force=force)
        self._kind = self._document.path.suffix.lower().removeprefix(".")
        if self._kind not in _KINDS:
            raise ArgumentError(f"a plot's name must end in one of {', '.join(_KINDS)}, and {path} doesn't")
        require("matplotlib", "plot", "plotting")

    def draw(self, tensor: Tensor, title: str, summary: Summary, counts: list[int], executor: Executor) -> None:
        if not tensor.size:
            raise ArgumentError("there is nothing to plot: the tensor has no elements")
        cells = heat_map(tensor, executor)
        rows, columns = _as_matrix(tensor)
        figures = require("matplotlib.figure", "plot", "plotting")
        figure = figures.Figure(figsize=(11, 4.5), dpi=110, layout="constrained")
        figure.suptitle(printable(shortened(title, 120)), parse_math=False)
        left, right = figure.subplots(1, 2, width_ratios=(3, 2))
        # Clipped to float32's range, as the map is, so that the axes' own arithmetic can't overflow.
        ends = (summary.min, summary.max) if summary.finite else (0, 0)
        low, high = (max(-3e38, min(3e38, float(end))) for end in ends)
        reach = max(-low, high) or 1
        image = left.imshow(
            cells,
            cmap="RdBu_r",
            vmin=-reach,
            vmax=reach,
            aspect="auto",
            interpolation="nearest",
            extent=(0, columns, rows, 0),
        )
        left.set_facecolor("black")  # which shows through NaN and infinity
        is_reduced = cells.size != tensor.size
        left.set_title("the value of largest magnitude in each block" if is_reduced else "values", size=10)
        figure.colorbar(image, ax=left)
        width = (high - low or 1) / len(counts)
        right.stairs(counts, [low + n * width for n in range(len(counts) + 1)], fill=True)
        right.set_yscale("symlog")
        right.set_title(f"histogram ({summary.nans:,} NaN, {summary.infinities:,} infinite)", size=10)
        content = io.BytesIO()
        figure.savefig(content, format=self._kind)
        self._document.publish(content.getvalue())
