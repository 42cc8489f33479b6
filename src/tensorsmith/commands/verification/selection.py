"""Selecting in each of the checkpoints that are verified."""

from __future__ import annotations

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import ArgumentError
from tensorsmith.jobs import steps
from tensorsmith.jobs.spec import JobSpec
from tensorsmith.models.model import Miss, Model
from tensorsmith.transforms.parts import mark_parts
from tensorsmith.transforms.patterns import Misses

_ROOT = ("root", "")  # its key among the misses


class Selection:
    """A root or a pattern is a mistake only if it matches in none of the checkpoints."""

    def __init__(self, spec: JobSpec) -> None:
        self._spec, self._misses = spec, Misses()

    def _named_as_selected(self, whole: Checkpoint) -> Checkpoint:
        """As in other commands, a root or a pattern may start with a component's name, which is its folder's."""
        if whole.origin.path is None:
            return whole
        prefix, option = f"{whole.origin.path.parent.name}.", self._spec.option
        given = (f"{(option('root') or '').rstrip('/')}.", *option("include"), *option("exclude"))
        is_named = prefix != "." and any(each.startswith(prefix) for each in given)
        if not is_named or any(name.startswith(prefix) for name in whole):
            return whole
        return whole.derive((prefix + name, tensor) for name, tensor in whole.items())

    def of(self, whole: Checkpoint) -> Checkpoint | None:
        """None if the selection passes this checkpoint by."""
        model = Model.of(self._named_as_selected(whole))
        mark_parts([model])
        try:
            selected = steps.apply(steps.SOURCE_STEPS, model, self._spec)
        except ArgumentError as error:
            message = str(error)  # without the frames that hold the index
            self._misses.add([(_ROOT, Miss(True, lambda: message))])
            return None
        self._misses.add([(_ROOT, None), *selected.misses.items()])
        return None if self._spec.option("include") and not selected else selected

    def refuse_mistakes(self) -> None:
        self._misses.refuse_errors()
