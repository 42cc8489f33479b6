"""What `track` found."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.base.text import notebook_table
from tensorsmith.base.units import counted
from tensorsmith.commands.track.curves import Curve
from tensorsmith.commands.track.order import Save
from tensorsmith.errors import MissingTensorError, suggestion

COLUMNS = ("checkpoint", "kind", "tensor", "index", "finding")


class RunFinding(NamedTuple):
    kind: str
    checkpoint: str
    step: int | None
    tensor: str | None
    index: Shape | None  # type: ignore[assignment]  # of the value. It hides a tuple's method
    message: str

    def cells(self) -> list[str]:
        """Under COLUMNS."""
        index = str(list(self.index)) if self.index else ""
        return [self.checkpoint, self.kind, self.tensor or "", index, self.message]


class Run:
    checkpoints: tuple[str, ...]  # their names, in order
    steps: tuple[int | None, ...]
    tensors: tuple[str, ...]
    findings: tuple[RunFinding, ...]  # the earliest first
    left_out: tuple[str, ...]

    def __init__(
        self, saves: Sequence[Save], curves: Mapping[str, Curve], findings: Sequence[RunFinding], notes: Sequence[str]
    ) -> None:
        self._saves, self._curves = saves, curves
        self.checkpoints = tuple(save.name for save in saves)
        self.steps = tuple(save.step for save in saves)
        self.tensors = tuple(curves)
        self.findings = tuple(findings)
        self.left_out = tuple(notes)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def verdict(self) -> str:
        start = "OK: no findings" if self.ok else f"SUSPECT: {counted(len(self.findings), 'finding')}"
        extent = f"{counted(len(self.tensors), 'tensor')} over {counted(len(self.checkpoints), 'checkpoint')}"
        return f"{start} in {extent}, from {self.checkpoints[0]} to {self.checkpoints[-1]}"

    def curve(self, name: str) -> dict[str, Any]:
        """`norm`, `max_abs`, `update`, `nan` and `inf`, each a list with a value or None for each checkpoint."""
        if name not in self._curves:
            raise MissingTensorError(f"the run has no floating-point tensor {name!r}.{suggestion(name, self._curves)}")
        return {"name": name, **self._curves[name].as_dict()}

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return outline_of(self) | {"tensors": list(curves_of(self))}

    def __repr__(self) -> str:
        return f"<Run {self.verdict}>"

    def _repr_html_(self) -> str:
        return notebook_table(self.verdict, COLUMNS, (each.cells() for each in self.findings), len(self.findings))


def outline_of(run: Run) -> dict[str, Any]:
    """All of `to_dict` but the tensors."""
    return {
        "ok": run.ok,
        "checkpoints": [{"name": save.name, "path": str(save.path), "step": save.step} for save in run._saves],
        "findings": [
            each._asdict() | {"index": None if each.index is None else list(each.index)} for each in run.findings
        ],
        "left_out": list(run.left_out),
    }


def curves_of(run: Run) -> Iterator[dict[str, Any]]:
    return map(run.curve, run.tensors)
