"""Selecting in each of the checkpoints that are verified."""

from __future__ import annotations

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import ArgumentError
from tensorsmith.jobs import steps
from tensorsmith.jobs.spec import JobSpec
from tensorsmith.models.model import Miss, Model
from tensorsmith.transforms.patterns import Misses


class Selection:
    """A root or a pattern is a mistake only if it matches in none of the checkpoints."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._misses = spec, Misses()

    def of(self, whole: Checkpoint) -> Checkpoint | None:
        """None if the selection passes this checkpoint by."""
        try:
            selected = steps.apply(steps.SOURCE_STEPS, Model.of(whole), self._spec)
        except ArgumentError as error:
            self._misses.add([(("root", ""), Miss(True, str(error).__str__))])
            return None
        self._misses.add([(("root", ""), None), *selected.misses.items()])
        return None if self._spec.option("include") and not selected else selected

    def refuse_mistakes(self) -> None:
        self._misses.refuse_errors()
