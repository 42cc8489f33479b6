"""What `diff` found."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tensorsmith.base.layout import Shape, unravel
from tensorsmith.base.text import figure, notebook_table
from tensorsmith.base.units import counted
from tensorsmith.core.tensor import Tensor
from tensorsmith.streaming.comparison import Difference

Status = Literal["equal", "close", "different", "shape"]
COLUMNS = ("name", "status", "mismatches", "max abs", "at", "max rel", "rmse", "rel rmse", "cosine", "note")


def _status_of(found: Difference) -> Status:
    if found.mismatches:
        return "different"
    return "close" if found.max_abs else "equal"


class TensorDiff(NamedTuple):
    """B is the reference for relative figures. `rmse` and `cosine` cover the pairs that are finite on both sides."""

    name: str
    status: Status
    dtype_a: str
    dtype_b: str
    shape_a: Shape
    shape_b: Shape
    mismatches: int | None = None
    first_mismatch: Shape | None = None
    max_abs: float | None = None  # infinite if a mismatch involves NaN or infinity
    worst_index: Shape | None = None
    max_rel: float | None = None
    max_rel_index: Shape | None = None
    rmse: float | None = None
    relative_rmse: float | None = None  # over the root mean square of B, or of A if B is all zeros
    cosine: float | None = None
    hint: str | None = None

    @classmethod
    def of(cls, name: str, a: Tensor, b: Tensor, found: Difference | None) -> TensorDiff:
        """`found` is None if the shapes differ."""
        described = (a.dtype.name, b.dtype.name, a.shape, b.shape)
        if found is None:
            return cls(name, "shape", *described)
        norms = math.sqrt(found.squares_a) * math.sqrt(found.squares_b)
        scale = found.squares_b or found.squares_a
        return cls(
            name,
            _status_of(found),
            *described,
            mismatches=found.mismatches,
            first_mismatch=unravel(found.first_mismatch, a.shape) if found.mismatches else None,
            max_abs=found.max_abs,
            worst_index=unravel(found.max_abs_at, a.shape) if found.max_abs else None,
            max_rel=found.max_rel,
            max_rel_index=unravel(found.max_rel_at, a.shape) if found.max_rel else None,
            rmse=math.sqrt(found.squared_error / (found.finite or 1)),
            relative_rmse=math.sqrt(found.squared_error / scale) if scale else 0.0,
            cosine=max(-1.0, min(1.0, found.dot / norms)) if 0 < norms < math.inf else None,
        )

    @property
    def differs(self) -> bool:
        return self.status in ("different", "shape")

    @property
    def severity(self) -> float:
        """Comparable between tensors of any scale."""
        is_measured = self.max_abs is not None and math.isfinite(self.max_abs + (self.relative_rmse or 0))
        return (self.relative_rmse or 0.0) if is_measured else math.inf

    @property
    def note(self) -> str:
        notes = [f"{list(self.shape_a)} against {list(self.shape_b)}"] if self.status == "shape" else []
        notes += [f"{self.dtype_a} against {self.dtype_b}"] if self.dtype_a != self.dtype_b and not self.hint else []
        notes += ["NaN or infinity on one side"] if self.max_abs == math.inf else []
        return "; ".join([*notes, self.hint] if self.hint else notes)

    def cells(self) -> list[str]:
        """Under COLUMNS."""
        index = "-" if self.worst_index is None else str(list(self.worst_index))
        cosine = "-" if self.cosine is None else f"{self.cosine:.6f}"
        errors = map(figure, (self.max_rel, self.rmse, self.relative_rmse))
        figures = figure(self.mismatches), figure(self.max_abs), index, *errors, cosine
        return [self.name, self.status, *figures, self.note]


def _strict(value: object) -> object:
    """JSON has no infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return list(value) if isinstance(value, tuple) else value


@dataclass(frozen=True, repr=False)
class Diff:
    a: str
    b: str
    rtol: float
    atol: float
    tensors: tuple[TensorDiff, ...]  # those on both sides, in A's order
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    metadata: Mapping[str, tuple[str | None, str | None]]  # the entries that differ
    hints: tuple[str, ...]  # about names
    left_out: tuple[str, ...]  # what was not compared, in words

    @property
    def equal(self) -> bool:
        """Whether names, shapes and values match. Dtypes and metadata are reported, and don't count."""
        return not (self.only_in_a or self.only_in_b or any(each.differs for each in self.tensors))

    def __bool__(self) -> bool:
        """Always true. `if diff(a, b)` and `assert diff(a, b)` mean opposite things, so no answer is safe."""
        warnings.warn("a Diff is always true, whatever it found. Test its .equal instead.", stacklevel=2)
        return True

    @property
    def verdict(self) -> str:
        tolerance = f"rtol={self.rtol:g}, atol={self.atol:g}" if self.rtol or self.atol else ""
        facts = []
        if differing := sum(each.differs for each in self.tensors):
            beyond = tolerance and f" beyond {tolerance}"
            facts.append(f"{differing:,} of {counted(len(self.tensors), 'tensor')} differ{beyond}")
        elif self.tensors or self.equal:
            within = tolerance and f" within {tolerance}"
            facts.append(f"{counted(len(self.tensors), 'tensor matches', 'tensors match')}{within}")
        if self.only_in_a:
            facts.append(f"{len(self.only_in_a):,} only in A")
        if self.only_in_b:
            facts.append(f"{len(self.only_in_b):,} only in B")
        if recast := sum(each.dtype_a != each.dtype_b for each in self.tensors):
            facts.append(f"{recast:,} changed dtype")
        return f"{'EQUAL' if self.equal else 'DIFFERENT'}: {', '.join(facts)}"

    def worst_first(self) -> list[TensorDiff]:
        return sorted(self.tensors, key=lambda each: (not each.differs, -each.severity))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints. A figure that isn't finite is None."""
        return outline_of(self) | {"tensors": list(map(as_dict, self.tensors))}

    def __repr__(self) -> str:
        return f"<Diff {self.verdict}>"

    def _repr_html_(self) -> str:
        rows = [[name, "only in A"] for name in self.only_in_a]
        rows += [[name, "only in B"] for name in self.only_in_b]
        rows += [each.cells() for each in self.worst_first()]
        return notebook_table(". ".join((self.verdict, *self.hints)), COLUMNS, rows, len(rows))


def outline_of(report: Diff) -> dict[str, Any]:
    """All of `to_dict` but the tensors."""
    return {
        "equal": report.equal,
        "rtol": report.rtol,
        "atol": _strict(report.atol),
        "only_in_a": list(report.only_in_a),
        "only_in_b": list(report.only_in_b),
        "hints": list(report.hints),
        "left_out": list(report.left_out),
        "metadata": {key: {"a": a, "b": b} for key, (a, b) in report.metadata.items()},
    }


def as_dict(entry: TensorDiff) -> dict[str, Any]:
    return {key: _strict(value) for key, value in entry._asdict().items()}
