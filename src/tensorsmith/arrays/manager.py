"""The Manager: a scope with a device, which creates tensors and frees them when it closes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

from tensorsmith.arrays import fills, operations
from tensorsmith.arrays.creation import asarray
from tensorsmith.arrays.sparse import SparseTensor
from tensorsmith.base.layout import Layout, ShapeLike, as_integers, as_shape
from tensorsmith.base.scope import Resource, Scope, closing_on_error, holdings_of
from tensorsmith.base.units import counted, format_size, parse_size
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTypeLike, as_dtype
from tensorsmith.engines import dlpack, engine_for
from tensorsmith.engines.base import Engine
from tensorsmith.errors import ArgumentError
from tensorsmith.exchange import intake
from tensorsmith.jobs import steps
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.opening import opened
from tensorsmith.jobs.options import Reading
from tensorsmith.jobs.spec import JobSpec, Sources, each_source
from tensorsmith.sources.cast import Overflow
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.memory import Buffer, Memory
from tensorsmith.sources.view import tie_key
from tensorsmith.streaming.reading import materialized, materialized_together
from tensorsmith.transforms.cast import cast
from tensorsmith.transforms.checks import refuse_unreadable

if TYPE_CHECKING:
    from numpy.random import Generator

Seed: TypeAlias = "int | Generator | None"

_FILL_STEP = 1 << 16  # elements


def _generator(seed: Seed) -> Generator:
    import numpy

    try:
        return numpy.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{seed!r} is not a seed: {error}") from error


class Manager(Scope):
    """Owns the tensors that it makes, and those computed from them, until it closes.

    `limit`, such as "2GiB", covers descendants too, and refuses an allocation before it is made.
    Default dtypes are NumPy's.
    """

    def __init__(self, *, device: str | Engine = "cpu", limit: int | str | None = None) -> None:
        super().__init__(None if limit is None else parse_size(limit))
        # A child on its parent's device shares the parent's queue, so tensors can move between them unsynchronised.
        self._owns_engine = not isinstance(device, Engine)
        self._engine = device if isinstance(device, Engine) else engine_for(device).fork()

    def close(self) -> None:
        """Close all holdings, the newest first. A failure is raised only after the rest are closed."""
        try:
            super().close()
        finally:
            if self._owns_engine:
                self._engine.trim()

    # The tree

    @property
    def engine(self) -> Engine:
        return self._engine

    @property
    def device(self) -> str:
        return self._engine.device

    @property
    def parent(self) -> Manager | None:
        return self._parent if isinstance(self._parent, Manager) else None

    def child(self, *, device: str | None = None, limit: int | str | None = None) -> Manager:
        """A manager that closes with this one, if not before."""
        is_here = device is None or engine_for(device, self._engine) is self._engine
        return self.attach(Manager(device=self._engine if is_here else str(device), limit=limit))

    def keep(self, resource: Resource) -> Resource:
        """Move a resource to the parent, so that it outlives this manager. A root manager sets it free."""
        self._require_open()
        return self.detach(resource) if self._parent is None else self._parent.attach(resource)

    def __repr__(self) -> str:
        state = (
            f"{counted(len(self._holdings), 'resource')}, {format_size(self.live_bytes)}" if self.is_open else "closed"
        )
        limit = "" if self.limit is None else f", limit {format_size(self.limit)}"
        return f"<Manager {self.uid} on {self.device}: {state}, peak {format_size(self.peak_bytes)}{limit}>"

    def debug_dump(self) -> str:
        """The tree of what this manager holds, one line each."""
        lines = [repr(self)]
        for resource, lenders in holdings_of(self):
            text = resource.debug_dump() if isinstance(resource, Manager) else repr(resource)
            first, *rest = text.splitlines() or [""]
            lines += [f"  {line}" for line in (first + (" (borrowed)" if lenders else ""), *rest)]
        return "\n".join(lines)

    # Memory

    def allocate(self, nbytes: int) -> Tensor:
        """Zeroed bytes, aligned to 64, as a uint8 tensor."""
        return self.empty(nbytes, "uint8")

    def empty(self, shape: ShapeLike, dtype: DTypeLike = "float64") -> Tensor:
        """A tensor whose values are not specified."""
        layout, dtype = Layout.row_major(as_shape(shape)), as_dtype(dtype)
        if layout.size % dtype.block_size:
            raise ArgumentError(f"the shape {layout.shape} ends inside a block of {dtype}")
        return Tensor(Memory(Buffer.allocate(self._engine, dtype.nbytes(layout.size), self), dtype), layout)

    def asarray(
        self,
        data: object,
        dtype: DTypeLike | None = None,
        *,
        shape: ShapeLike | None = None,
        overflow: Overflow = "error",
    ) -> Tensor:
        """As `tensorsmith.asarray`, but owned here. A Tensor is copied, and so keeps its own owner."""
        self._require_open()
        tensor = as_tensor(intake.deferred_array(data, dtype, shape, overflow, self._engine)[1])
        if isinstance(data, Tensor) or tensor.memory is None or tensor.memory.engine is not self._engine:
            return materialized(tensor, self._engine, self)
        return self.attach(tensor)

    def from_pointer(
        self,
        address: int,
        shape: ShapeLike,
        dtype: DTypeLike,
        *,
        strides: ShapeLike | None = None,
        keep_alive: object = None,
        readonly: bool = False,
    ) -> Tensor:
        """Wrap memory at an address, which can't be checked. `keep_alive` is held while the memory is in use."""
        layout, dtype = Layout.row_major(as_shape(shape)), as_dtype(dtype)
        if strides is not None:
            layout = layout._replace(strides=as_integers(strides))
        if len(layout.strides) != len(layout.shape):
            raise ArgumentError(f"the strides {layout.strides} don't match the shape {layout.shape}")
        if dtype.block_size > 1:
            raise ArgumentError(f"{dtype} is packed. Wrap its bytes as uint8, and give those to asarray().")
        if not isinstance(address, int) or not 0 <= address < 2**64 or (address == 0 and layout.size):
            raise ArgumentError(f"{address} is not an address")
        memory = dlpack.Foreign(keep_alive, address, self._engine.dlpack_device, dtype, layout, readonly)
        return self.attach(as_tensor(intake.adopt(memory, self._engine)))

    @taking(Reading)
    def load(
        self,
        path: Sources,
        *,
        dtype: DTypeLike | None = None,
        overflow: Overflow = "error",
        **reading: Unpack[Reading],
    ) -> Checkpoint:
        """Read a checkpoint of any format into memory. `dtype` casts its floats. Tied names share memory."""
        spec = JobSpec.of(each_source(path), {**reading, "dtype": dtype, "overflow": overflow})
        with Scope() as files:
            stored = opened(spec, files)
            refuse_unreadable(stored)
            checkpoint = steps.apply([cast], stored, spec)
            distinct: dict[Hashable, Tensor] = {tie_key(tensor): tensor for tensor in checkpoint.values()}
            with closing_on_error(self.child()) as scope:
                copies = materialized_together(list(distinct.values()), self._engine, scope)
        loaded = dict(zip(distinct, copies, strict=True))
        tensors = ((name, loaded[tie_key(tensor)]) for name, tensor in checkpoint.items())
        return checkpoint.derive(tensors, scope=scope)

    # Filled tensors

    def zeros(self, shape: ShapeLike, dtype: DTypeLike = "float64") -> Tensor:
        has_zero = as_dtype(dtype).name != "float8_e8m0fnu"
        return self.empty(shape, dtype) if has_zero else self.full(shape, 0, dtype)

    def ones(self, shape: ShapeLike, dtype: DTypeLike = "float64") -> Tensor:
        return self.full(shape, 1, dtype)

    def full(self, shape: ShapeLike, value: object, dtype: DTypeLike | None = None) -> Tensor:
        dtype = asarray(value).dtype if dtype is None else as_dtype(dtype)
        repeated = asarray(value, dtype if dtype.block_size == 1 else None).broadcast_to(shape)
        return materialized(deferred_cast(repeated, dtype), self._engine, self)

    def eye(self, rows: int, cols: int | None = None, k: int = 0, dtype: DTypeLike = "float64") -> Tensor:
        """Ones on diagonal `k`, which is above the main one if positive."""
        rows, cols = as_shape((rows, rows if cols is None else cols))
        return self._filled((rows, cols), dtype, fills.diagonal(rows, cols, *as_integers([k])))

    def arange(
        self, start: float, stop: float | None = None, step: float = 1, dtype: DTypeLike | None = None
    ) -> Tensor:
        if stop is None:
            start, stop = 0, start
        return self._filled(*fills.arange(start, stop, step, None if dtype is None else as_dtype(dtype)))

    def linspace(
        self, start: float, stop: float, num: int = 50, *, endpoint: bool = True, dtype: DTypeLike = "float64"
    ) -> Tensor:
        (count,) = as_shape([num])
        return self._filled(count, dtype, fills.linspace(start, stop, count, endpoint, as_dtype(dtype)))

    def uniform(
        self, shape: ShapeLike, low: float = 0, high: float = 1, *, dtype: DTypeLike = "float64", seed: Seed = None
    ) -> Tensor:
        """From `low` up to but never reaching `high`, even after rounding to the dtype."""
        return self._filled(shape, dtype, fills.uniform(low, high, as_dtype(dtype)), seed)

    def normal(
        self, shape: ShapeLike, mean: float = 0, std: float = 1, *, dtype: DTypeLike = "float64", seed: Seed = None
    ) -> Tensor:
        return self._filled(shape, dtype, fills.normal(mean, std), seed)

    def bernoulli(self, shape: ShapeLike, p: float = 0.5, *, dtype: DTypeLike = "float64", seed: Seed = None) -> Tensor:
        """1 with probability `p`, and otherwise 0."""
        return self._filled(shape, dtype, fills.bernoulli(p), seed)

    def multinomial(self, n: int, probabilities: object, shape: ShapeLike = (), *, seed: Seed = None) -> Tensor:
        """Counts of each outcome in `n` trials, on a last axis after `shape`. The last outcome takes what is left."""
        chances = asarray(probabilities)
        if chances.ndim != 1 or not chances.size:
            raise ArgumentError(f"the probabilities must be one list, not of shape {chances.shape}")
        fill = fills.multinomial(as_integers([n])[0], chances.tolist())
        step = max(1, _FILL_STEP // chances.size) * chances.size
        return self._filled((*as_shape(shape), chances.size), "int64", fill, seed, step)

    def _filled(
        self, shape: ShapeLike, dtype: DTypeLike, fill: fills.Fill, seed: Seed = 0, step: int = _FILL_STEP
    ) -> Tensor:
        """Random values are drawn in order, so they are those of one call to NumPy's generator."""
        random, tensor = _generator(seed), self.empty(shape, dtype)
        flat = tensor.reshape(tensor.size)
        with closing_on_error(tensor):
            for start in range(0, flat.size, step):
                flat[start : start + step] = fill(random, start, min(flat.size, start + step))
        return tensor

    # Sparse tensors

    def csr(self, data: object, indptr: object, indices: object, shape: ShapeLike) -> SparseTensor:
        return SparseTensor("csr", shape, data, indices, indptr, self._engine, self)

    def row_sparse(self, data: object, indices: object, shape: ShapeLike) -> SparseTensor:
        return SparseTensor("row_sparse", shape, data, indices, None, self._engine, self)

    def coo(self, data: object, indices: object, shape: ShapeLike) -> SparseTensor:
        """`indices` has a row for each axis and a column for each value."""
        return SparseTensor("coo", shape, data, indices, None, self._engine, self)

    def from_scipy(self, array: Any) -> SparseTensor:
        """A CSR matrix stays one, and every other format becomes coo."""
        if not hasattr(array, "tocoo"):
            raise ArgumentError(f"expected a SciPy sparse array, not {type(array).__name__}")
        if array.format == "csr" and array.ndim == 2:
            return self.csr(array.data[: array.nnz], array.indptr, array.indices[: array.nnz], array.shape)
        coordinates = array.tocoo()
        return self.coo(coordinates.data, coordinates.coords, array.shape)

    # Operations

    def invoke(
        self,
        name: str,
        inputs: Tensor | Sequence[object],
        out: Tensor | Sequence[Tensor] | None = None,
        **params: object,
    ) -> Any:
        """Run the engine's operation of that name, such as "matmul" or "linalg.svd".

        Returns a Tensor, or a tuple if the operation has several results. They are owned here, or
        else written to `out`. A limit applies once they exist, since their size isn't known before.
        """
        self._require_open()
        arguments = inputs if isinstance(inputs, list | tuple) else [inputs]
        if out is not None:
            operations.run_into(self._engine, name, arguments, params, out)
            return out
        results = operations.run(self._engine, name, arguments, params)
        several = results if isinstance(results, tuple) else (results,)
        self._attach_all([resource for each in several for resource in each._resources()])
        return results
