"""Sparse tensors: CSR matrices, whole rows, and coordinates. The parts live on a device; NumPy works on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

from tensorsmith.arrays.creation import asarray
from tensorsmith.base import indexing
from tensorsmith.base.extras import require
from tensorsmith.base.layout import Layout, Shape, ShapeLike, as_shape
from tensorsmith.base.scope import Closeable, Handle, Scope, closing_on_error
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, NUMPY_DTYPES, DType
from tensorsmith.engines.base import Engine
from tensorsmith.errors import ArgumentError, BoundsError
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.memory import Buffer, Memory
from tensorsmith.streaming.reading import materialized_together

if TYPE_CHECKING:
    from numpy.typing import NDArray

Format = Literal["csr", "row_sparse", "coo"]


def _index_tensor(name: str, values: object) -> Tensor:
    tensor = asarray(values)
    if tensor.size and tensor.dtype.kind not in ("int", "uint"):
        raise ArgumentError(f"{name} must be integers, not {tensor.dtype}")
    return deferred_cast(tensor, DTYPES["int64"])


def _require_below(indices: NDArray[Any], length: int, axis: int) -> None:
    if (outside := indices[(indices < 0) | (indices >= length)]).size:
        raise BoundsError(f"index {outside[0]} is out of range for axis {axis}, of length {length}")


class SparseTensor(Handle):
    """Made by a manager's `csr`, `row_sparse`, `coo` or `from_scipy`, which copy and check the parts.

    csr: row r has `data[indptr[r]:indptr[r + 1]]`, in the columns that `indices` gives.
    row_sparse: `data[i]` is row `indices[i]`. coo: `data[i]` is at `indices[:, i]`.
    Values at one position add up.
    """

    format: Format
    shape: Shape

    def __init__(
        self,
        format: Format,
        shape: ShapeLike,
        data: object,
        indices: object,
        indptr: object | None,
        engine: Engine,
        owner: Scope | None,
    ) -> None:
        self.format = format
        self.shape = as_shape(shape)
        self._engine = engine
        parts = [asarray(data), _index_tensor("indices", indices)]
        parts += [_index_tensor("indptr", indptr)] if format == "csr" else []
        self._check_shapes(*parts)
        self._parts = materialized_together(parts, engine, owner)
        with closing_on_error(self):
            self._check_indices()

    def _check_shapes(self, data: Tensor, indices: Tensor, indptr: Tensor | None = None) -> None:
        if not self.shape or (self.format == "csr" and self.ndim != 2):
            raise ArgumentError(f"a {self.format} tensor can't have the shape {self.shape}")
        if data.dtype.block_size > 1 or data.dtype.name in ("float8_e8m0fnu", "complex32"):
            raise ArgumentError(f"a sparse tensor can't hold {data.dtype}")
        count = data.shape[0] if data.shape else 0
        expected = {
            "data": (data, (count, *self.shape[1:]) if self.format == "row_sparse" else (count,)),
            "indices": (indices, (self.ndim, count) if self.format == "coo" else (count,)),
            "indptr": (indptr, (self.shape[0] + 1,)),
        }
        for name, (part, shape) in expected.items():
            if part is not None and part.shape != shape:
                raise ArgumentError(
                    f"in a {self.format} tensor of shape {self.shape} with {count} entries, "
                    f"{name} must have the shape {shape}, not {part.shape}"
                )

    def _check_indices(self) -> None:
        indices = self.indices.numpy()
        if self.indptr is not None:
            indptr = self.indptr.numpy()
            if indptr[0] != 0 or indptr[-1] != len(indices) or (indptr[1:] < indptr[:-1]).any():
                raise ArgumentError(
                    f"indptr must rise from 0 to {len(indices)} and never fall, but it is {self.indptr}"
                )
            _require_below(indices, self.shape[1], 1)
        else:
            for axis, along in enumerate(indices if self.format == "coo" else [indices]):
                _require_below(along, self.shape[axis], axis)

    @property
    def data(self) -> Tensor:
        return self._parts[0]

    @property
    def indices(self) -> Tensor:
        return self._parts[1]

    @property
    def indptr(self) -> Tensor | None:
        return self._parts[2] if self.format == "csr" else None

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nnz(self) -> int:
        """How many values are stored."""
        return self.data.size

    @property
    def device(self) -> str:
        return self._engine.device

    def __repr__(self) -> str:
        return f"<SparseTensor {self.format} {self.dtype} {list(self.shape)}, {self.nnz:,} stored>"

    @property
    def _owner(self) -> Scope | None:
        return self.data.memory.owner if self.data.memory else None

    def _coordinates(self) -> tuple[NDArray[Any], ...]:
        """An array for each axis that is indexed. The parts are writable, so they are checked again."""
        import numpy

        self._check_indices()
        indices = self.indices.numpy()
        if self.indptr is not None:
            return numpy.repeat(numpy.arange(self.shape[0]), numpy.diff(self.indptr.numpy())), indices
        return tuple(indices) if self.format == "coo" else (indices,)

    def to_dense(self) -> Tensor:
        import numpy

        coordinates, values, layout = self._coordinates(), self.data.numpy(), Layout.row_major(self.shape)
        buffer = Buffer.allocate(self._engine, self.dtype.nbytes(layout.size), self._owner)
        with closing_on_error(buffer), self._engine.uploading(buffer.block) as host:
            dense = numpy.frombuffer(host, self.dtype.numpy()).reshape(self.shape)
            dense[...] = 0
            numpy.add.at(dense, coordinates, values)
        return Tensor(Memory(buffer, self.dtype), layout)

    def copy_rows(self, ranges: Iterable[Sequence[SupportsIndex]]) -> SparseTensor:
        """The half-open (start, stop) ranges of rows, in the order given, in the same format."""
        import numpy

        starts, counts = (numpy.array(each, numpy.int64) for each in indexing.row_ranges(self.shape, ranges))
        rows, *others = self._coordinates()
        order = numpy.argsort(rows, kind="stable")
        low, high = numpy.searchsorted(rows[order], [starts, starts + counts])
        # The entries of each range, end to end, and how far each range's rows move.
        lengths = high - low
        picked = order[numpy.repeat(low - (lengths.cumsum() - lengths), lengths) + numpy.arange(lengths.sum())]
        new_rows = rows[picked] + numpy.repeat(counts.cumsum() - counts - starts, lengths)
        shape, indptr = (int(counts.sum()), *self.shape[1:]), None
        if self.format == "csr":
            indices, indptr = others[0][picked], numpy.searchsorted(new_rows, numpy.arange(shape[0] + 1))
        else:
            indices = (
                numpy.stack([new_rows, *(along[picked] for along in others)]) if self.format == "coo" else new_rows
            )
        return SparseTensor(self.format, shape, self.data.numpy()[picked], indices, indptr, self._engine, self._owner)

    __iter__ = None  # or Python would take the error from __getitem__(0) for an empty sequence

    def __getitem__(self, rows: slice) -> SparseTensor:
        if not isinstance(rows, slice):
            raise BoundsError(f"a sparse tensor takes a slice of rows, not {rows!r}")
        picked = indexing.indexed(Layout.row_major(self.shape[:1]), rows)
        (count,), (step,), first = picked
        if step == 1:
            return self.copy_rows([(first, first + count)])
        return self.copy_rows((row, row + 1) for row in range(first, first + count * step, step))

    def to_scipy(self) -> Any:
        """A `coo_array` for the coo format, and otherwise a `csr_array`. It is a copy."""
        import numpy

        sparse = require("scipy.sparse", "sparse", "exchange with SciPy")
        if self.dtype.name not in NUMPY_DTYPES or self.dtype.name == "float16":
            raise ArgumentError(f"SciPy's sparse arrays have no {self.dtype}")
        if self.format != "coo" and self.ndim != 2:
            raise ArgumentError(f"SciPy's CSR arrays are matrices, and this has the shape {self.shape}")
        coordinates, data = self._coordinates(), self.data.numpy()
        if self.format == "row_sparse":
            count, width = data.shape
            coordinates = numpy.repeat(coordinates[0], width), numpy.tile(numpy.arange(width), count)
        array = sparse.coo_array((data.reshape(-1), coordinates), shape=self.shape, copy=True)
        return array if self.format == "coo" else array.tocsr()

    def _resources(self) -> Sequence[Closeable]:
        return [resource for part in self._parts for resource in part._resources()]

    def close(self) -> None:
        for part in self._parts:
            part.close()
