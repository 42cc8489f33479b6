"""What a conversion wrote."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.sources.stored import stored_under
from tensorsmith.storage.places import Place


class PlannedTensor(NamedTuple):
    name: str | None
    dtype: str
    shape: Shape
    nbytes: int
    files: tuple[str, ...]  # that it is read from
    steps: tuple[str, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> PlannedTensor:
        files = tuple(dict.fromkeys(stored.storage.path for stored in stored_under(tensor.source)))
        return cls(tensor.name, tensor.dtype.name, tensor.shape, tensor.nbytes, files, tensor.history)


@dataclass(frozen=True)
class Conversion:
    """What was written, or what a dry run would write."""

    files: Mapping[Place, int]  # with their sizes in bytes
    tensors: tuple[str, ...]
    left_out: tuple[str, ...]  # in words
    plan: tuple[PlannedTensor, ...] = ()  # of a dry run
    warnings: tuple[str, ...] = ()  # where the output won't be what its user may think
    copied: tuple[str, ...] = ()  # the source folder's other files, by their paths in the output
    replaced: tuple[str, ...] = ()  # the files that were in the way, likewise
    # For the codes that --quantize wrote in this run, the worst first: their RMSE over the weight's root mean square.
    relative_errors: Mapping[str, float] = field(default_factory=dict, hash=False)

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())
