"""Statistics of a tensor's values, streamed. A complex number counts as its modulus."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.sources.view import View
from tensorsmith.streaming.chunking import Singly
from tensorsmith.streaming.comparison import require_decodable
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.reading import chunk_of
from tensorsmith.streaming.scanning import scan

_FLOAT16_OVERFLOW = 65520  # the least magnitude that rounds to infinity


class Summary(NamedTuple):
    """`min`, `max`, `mean` and `deviations`, the sum of squared deviations, cover the `finite` values."""

    finite: int = 0
    zeros: int = 0
    nans: int = 0
    infinities: int = 0
    min: float = math.inf
    max: float = -math.inf
    mean: float = 0.0
    deviations: float = 0.0

    def then(self, later: Summary) -> Summary:
        finite = self.finite + later.finite
        shift, share = later.mean - self.mean, later.finite / (finite or 1)
        return Summary(
            finite,
            self.zeros + later.zeros,
            self.nans + later.nans,
            self.infinities + later.infinities,
            min(self.min, later.min),
            max(self.max, later.max),
            self.mean + shift * share,
            self.deviations + later.deviations + (shift * shift * share * self.finite if share and self.finite else 0),
        )

    @property
    def max_abs(self) -> float:
        return max(-self.min, self.max, 0)

    @property
    def std(self) -> float:
        return math.sqrt(self.deviations / (self.finite or 1))

    def as_dict(self, tensor: View) -> dict[str, float | None]:
        """A figure that has no finite value is None."""
        figures = {"min": self.min, "max": self.max, "mean": self.mean, "std": self.std}
        is_cast = tensor.dtype.kind in ("float", "quantized")
        return {
            **{key: value if self.finite and math.isfinite(value) else None for key, value in figures.items()},
            "zeros": self.zeros,
            "nan": self.nans,
            "inf": self.infinities,
            "overflows_float16": is_cast and self.max_abs >= _FLOAT16_OVERFLOW,
        }


def summarize_chunk(chunk: memoryview, dtype: DType) -> Summary:
    finite, zeros, nans, infinities, low, high, mean, deviations = kernels.summarize(chunk, dtype)
    if dtype.kind in ("bool", "int", "uint"):
        return Summary(finite, zeros, nans, infinities, sum(map(int, low)), sum(map(int, high)), mean, deviations)
    # Adding the parts as floats also turns -0.0 into 0.0, where builds could differ on which came first.
    return Summary(finite, zeros, nans, infinities, sum(low), sum(high), mean, deviations)


def summarize(tensors: Sequence[View], executor: Executor) -> list[Summary]:
    for tensor in tensors:
        require_decodable(tensor)

    def measure(number: int, _: int, chunks: Sequence[memoryview]) -> Summary:
        return summarize_chunk(chunks[0], tensors[number].dtype)

    results = scan(Singly(tensors), measure, Summary.then, executor)
    return [result or Summary() for result in results]


def histogram(tensor: View, summary: Summary, bins: int, executor: Executor) -> list[int]:
    """Counts of the finite values, in equal parts of the range from `summary.min` to `summary.max`."""

    def count(_: int, start: int, stop: int) -> list[int]:
        with chunk_of(tensor, start, stop) as chunk:
            return kernels.histogram(chunk, tensor.dtype, float(summary.min), float(summary.max), bins)

    return executor.run([(tensor,)], count, lambda a, b: list(map(operator.add, a, b)))[0] or [0] * bins
