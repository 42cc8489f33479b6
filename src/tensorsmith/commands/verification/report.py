"""What `verify` found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorsmith.base.text import notebook_table
from tensorsmith.base.units import counted, format_size


class Finding(NamedTuple):
    kind: str
    tensor: str | None
    message: str


@dataclass(frozen=True)
class Verification:
    faults: tuple[Finding, ...]
    warnings: tuple[Finding, ...] = ()
    tensors: int = 0
    nbytes: int = 0
    _checkpoints: int = field(default=1, repr=False)

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def verdict(self) -> str:
        warnings = f", {counted(len(self.warnings), 'warning')}" if self.warnings else ""
        extent = f" in {counted(self.tensors, 'tensor')} ({format_size(self.nbytes)})" if self.tensors else ""
        if self.tensors and self._checkpoints > 1:
            extent += f" of {self._checkpoints:,} checkpoints"
        start = "OK: no faults" if self.ok else f"FAULTY: {counted(len(self.faults), 'fault')}"
        return f"{start}{warnings}{extent}"

    def rows(self) -> list[list[str]]:
        findings = (("fault", self.faults), ("warning", self.warnings))
        return [[level, each.tensor or "", each.message] for level, found in findings for each in found]

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "tensors": self.tensors,
            "nbytes": self.nbytes,
            "faults": [each._asdict() for each in self.faults],
            "warnings": [each._asdict() for each in self.warnings],
        }

    def _repr_html_(self) -> str:
        rows = self.rows()
        return notebook_table(self.verdict, ("", "tensor", "finding"), rows, len(rows))
