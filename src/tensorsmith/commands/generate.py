"""Writing test tensors. Values are made as they are written, so size costs no memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

from tensorsmith.arrays import fills
from tensorsmith.base.layout import Layout, Shape, ShapeLike, as_shape
from tensorsmith.base.scope import Scope
from tensorsmith.commands.convert import save
from tensorsmith.commands.open import open
from tensorsmith.core.checkpoint import Checkpoint, Origin, tie_aliases
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DTYPES, DType, DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError, suggestion
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.opening import opened
from tensorsmith.jobs.options import Writing
from tensorsmith.jobs.spec import JobSpec
from tensorsmith.jobs.values import Permutations
from tensorsmith.models.model import Model
from tensorsmith.output.report import Conversion
from tensorsmith.sources.cast import Overflow, as_overflow
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.source import Source
from tensorsmith.storage.places import PathLike

# Each stretch of this many elements has a generator of its own, so any of them can be made first.
_STRETCH = 1 << 16
_PARAMETERS: dict[str, dict[str, float]] = {
    "ramp": {"start": 10, "step": 10},
    "zeros": {},
    "ones": {},
    "uniform": {"low": 0, "high": 1},
    "normal": {"mean": 0, "std": 1},
    "bernoulli": {"p": 0.5},
}
_SPEC = re.compile(r"(?P<name>.+)=(?P<shape>(\s*\d+\s*([x,*]\s*\d+\s*)*)?)(:(?P<dtype>.+))?", re.IGNORECASE | re.DOTALL)


class _Generated(Source):
    __slots__ = ("_fill", "_key", "_size")

    def __init__(self, fill: fills.Fill, key: Sequence[int], size: int) -> None:
        self._fill, self._key, self._size = fill, key, size
        super().__init__(as_dtype(self._values(0, 0).dtype))

    def _values(self, stretch: int, stop: int) -> Any:
        import numpy

        return self._fill(numpy.random.default_rng([stretch, *self._key]), stretch * _STRETCH, stop)

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        values, stretch = None, -1
        for start, count in zip(starts, counts, strict=True):
            while count:
                if values is None or start // _STRETCH != stretch:
                    stretch = start // _STRETCH
                    values = self._values(stretch, min(self._size, (stretch + 1) * _STRETCH))
                part = values[start % _STRETCH :][:count]
                out[: part.nbytes] = part.view("uint8").data
                out, start, count = out[part.nbytes :], start + len(part), count - len(part)


def _parse_fill(text: str) -> tuple[str, list[float]]:
    """`normal`, `normal:0,0.02` or `normal:std=0.02`."""
    kind, _, given = text.strip().lower().replace("(", ":").removesuffix(")").partition(":")
    if kind not in _PARAMETERS:
        raise ArgumentError(
            f"the fill is one of {', '.join(_PARAMETERS)}, not {text!r}.{suggestion(kind, _PARAMETERS)}"
        )
    values: dict[str, float] = dict(_PARAMETERS[kind])
    names = list(values)
    try:
        for position, part in enumerate(given.split(",") if given else ()):
            name, _, number = part.strip().rpartition("=")
            name = names[names.index(name.strip()) if name else position]
            values[name] = int(number) if re.fullmatch(r"\s*[-+]?\d+", number) else float(number)
    except (ValueError, IndexError):
        raise ArgumentError(f"{text!r} is not valid: {kind} takes {' and '.join(names) or 'no parameters'}") from None
    return kind, [fills.number(name, value) for name, value in values.items()]


def _fill(kind: str, values: list[float], dtype: DType, size: int) -> fills.Fill:
    if kind == "uniform":
        return fills.uniform(values[0], values[1], DTYPES["float32"] if dtype.kind == "quantized" else dtype)
    if kind == "normal":
        return fills.normal(*values)
    if kind == "bernoulli":
        return fills.bernoulli(*values)
    start, step = values or (int(kind == "ones"), 0)
    fits = max(abs(start), abs(start + step * size)) < 2**63
    return fills.ramp(start, step) if fits else fills.ramp(float(start), float(step))


def _parse_tensor(text: str, default: DType) -> tuple[str, Shape, DType]:
    if not (spec := _SPEC.fullmatch(text)):
        raise ArgumentError(f"a tensor is given as NAME=2x3x4 or NAME=2x3x4:DTYPE, not as {text!r}")
    return spec["name"], as_shape(map(int, re.findall(r"\d+", spec["shape"]))), as_dtype(spec["dtype"] or default)


@taking(Writing)
def generate(
    destination: PathLike,
    tensors: str | Iterable[str] | Mapping[str, ShapeLike] = (),
    *,
    like: PathLike | None = None,
    fill: str = "ramp",
    seed: int = 0,
    dtype: DTypeLike = "float32",
    overflow: Overflow = "error",
    permute: Permutations = (),
    **writing: Unpack[Writing],
) -> Conversion:
    """Write tensors given as "NAME=2x3x4[:DTYPE]" or as a mapping to shapes, and those of the checkpoint `like`.

    `dtype` is for the tensors that name none. A tensor's values depend only on the fill, the seed, and
    its own name, size and dtype. The other options are those of `save`.
    """
    kind, values = _parse_fill(fill)
    default = as_dtype(dtype)
    if not isinstance(seed, int) or not 0 <= seed < 2**64:
        raise ArgumentError(f"the seed is an integer from 0 to 2^64 - 1, not {seed!r}")
    wanted: list[tuple[str, Shape, DType]] = []
    tied_to: dict[str, str] = {}
    origin = Origin()
    if like is not None:
        with open(like) as model:
            tied_to = tie_aliases(model)
            origin = Origin(stored_shapes=model.origin.stored_shapes)
            wanted += [(name, tensor.shape, tensor.dtype) for name, tensor in model.items()]
    if isinstance(tensors, Mapping):
        wanted += [(name, as_shape(shape), default) for name, shape in tensors.items()]
    else:
        wanted += [_parse_tensor(text, default) for text in ([tensors] if isinstance(tensors, str) else tensors)]
    if not wanted:
        raise ArgumentError("there is nothing to generate. Give --tensor NAME=2x3x4, or --like MODEL.")

    def tensor(name: str, shape: Shape, dtype: DType) -> Tensor:
        layout, key = Layout.row_major(shape), [*divmod(seed, 2**32), len(name), *map(ord, name)]
        source = _Generated(_fill(kind, values, dtype, layout.size), key, layout.size)
        return deferred_cast(Tensor(source, layout, name, (f"filled with {fill}",)), dtype, as_overflow(overflow))

    made = [(spec[0], tensor(*spec)) for spec in wanted]
    by_name = dict(made)
    tied = ((name, by_name[tied_to[name]] if name in tied_to else each) for name, each in made)
    spec = JobSpec.of([Model.of(Checkpoint(tied, {}, origin, Scope()))], {"permute": permute})
    return save(opened(spec, Scope()), destination, **writing)
