"""Reading each checkpoint beside the one before it. No more than those two are open."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import TypeAlias

from tensorsmith.base.limits import LimitError
from tensorsmith.base.scope import Scope, closing_on_error
from tensorsmith.base.units import counted
from tensorsmith.commands.track import judging
from tensorsmith.commands.track.curves import Curve, Point
from tensorsmith.commands.track.judging import Sign
from tensorsmith.commands.track.order import Save
from tensorsmith.commands.track.report import Run, RunFinding
from tensorsmith.core.tensor import Tensor
from tensorsmith.engines import kernels
from tensorsmith.errors import ArgumentError, FormatError, StorageError, TensorsmithError, UnreachableError, some_of
from tensorsmith.jobs.opening import opened
from tensorsmith.jobs.spec import JobSpec
from tensorsmith.models.model import Model, Requested
from tensorsmith.sources.view import tie_key
from tensorsmith.streaming.checksums import checking_sums, users_of
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.updates import Update, follow
from tensorsmith.transforms.checks import refuse_broken, refuse_expansion

Tensors: TypeAlias = Mapping[str, Tensor]


def _is_followed(tensor: Tensor) -> bool:
    """Integers are counters, generators' states or codes, whose norms mean nothing."""
    source = tensor.source
    is_number = tensor.dtype.kind in ("float", "complex", "quantized") and kernels.can_decode(tensor.dtype)
    return is_number and not source.problem and not (source.part and source.part.is_codes)


def _aliases(ties: Iterable[list[str]], tensors: Tensors, earlier: Tensors) -> dict[str, str]:
    """From a name to the first whose figures it has: they are tied, and so were their earlier selves."""
    aliases: dict[str, str] = {}
    for names in ties:
        first_names: dict[object, str] = {}
        for name in filter(tensors.__contains__, names):
            first = first_names.setdefault(name in earlier and tie_key(earlier[name]), name)
            if first != name:
                aliases[name] = first
    return aliases


def _measured(tensors: Tensors, earlier: Tensors, aliases: Mapping[str, str], executor: Executor) -> dict[str, Update]:
    """Aliases are not read."""
    paired = [name for name in tensors if name in earlier and name not in aliases]
    alone = [name for name in tensors if name not in earlier and name not in aliases]
    with checking_sums(users_of(tensors.items()), executor.threads):
        results = follow([(tensors[name], earlier[name]) for name in paired], executor)
        results += follow([(tensors[name],) for name in alone], executor)
    found = dict(zip(chain(paired, alone), results, strict=True))
    return {name: found[aliases.get(name, name)] for name in tensors}


class Follower:
    def __init__(self, saves: Sequence[Save], spec: JobSpec, executor: Executor) -> None:
        self._saves, self._spec, self._executor = saves, spec, executor
        self._curves: dict[str, Curve] = {}
        self._intervals: list[int | None] = [None] * len(saves)  # in steps, since the last sound checkpoint
        self._findings: list[RunFinding] = []
        self._errors: dict[Save, TensorsmithError] = {}
        self._unfollowed: dict[str, None] = {}  # in order
        self._notes: dict[str, str] = {}  # the first of each form, since most checkpoints have the same
        self._moving: set[int] = set()  # the checkpoints at which some weight has changed
        self._previous: tuple[Save, Model] | None = None  # the last sound one

    def run(self, notes: Sequence[str]) -> Run:
        try:
            for number, save in enumerate(self._saves):
                self._advance(number, save)
        finally:
            if self._previous:
                self._previous[1].close()
        if self._previous is None:
            raise next(iter(self._errors.values()))
        if not self._curves:
            raise ArgumentError(f"there is no floating-point tensor to follow{self._about_unfollowed()}")
        if self._unfollowed:
            notes = [*notes, f"{counted(len(self._unfollowed), 'tensor')}{self._about_unfollowed()}"]
        return Run(self._saves, self._curves, self._final_findings(), [*notes, *self._notes.values()])

    def _about_unfollowed(self) -> str:
        return f" of integers, of quantised codes or without values: {some_of(list(self._unfollowed))}"

    def _advance(self, number: int, save: Save) -> None:
        try:
            with closing_on_error(Scope()) as scope:
                model = opened(self._spec._replace(sources=(save.path,)), scope)
                refuse_broken(model)
                self._read(number, save, model)
        except (FormatError, StorageError) as error:
            is_mistyped = isinstance(error, StorageError) and save.path in self._spec.places
            if is_mistyped or isinstance(error, LimitError | UnreachableError):
                raise
            self._errors[save] = type(error)(str(error))  # without the frames that hold its index
            self._report(save, None, Sign("damaged", None, str(error)))
            return
        if self._previous:
            self._previous[1].close()
        self._previous = save, model

    def _read(self, number: int, save: Save, model: Model) -> None:
        """Nothing is recorded until all of it has been read, since its checksums may fail."""
        tensors = {name: tensor for name, tensor in model.items() if _is_followed(tensor)}
        refuse_expansion(model, tensors.values())
        self._executor.expect(sum(tensor.nbytes for tensor in tensors.values()) * (len(self._saves) - number))
        earlier = self._in_previous(tensors)
        found = _measured(tensors, earlier, _aliases(model.ties, tensors, earlier), self._executor)

        self._unfollowed |= dict.fromkeys(name for name in model if name not in tensors)
        for note in model.origin.notes:
            if not isinstance(note, Requested):
                self._notes.setdefault(re.sub("[0-9]+", "", note), note)
        if self._previous:
            self._compare_wholes(number, model, [found[name] for name in earlier if judging.is_learnt(name)])
        self._share_names(tensors)
        for name, tensor in tensors.items():
            curve = self._curves.get(name) or self._curves.setdefault(name, Curve(len(self._saves)))
            curve.add(number, tensor, Point.of(found[name], has_earlier=name in earlier))
        signs = judging.signs(found, self._curves, number, self._intervals)
        for name, sign in sorted(signs, key=lambda named: named[1].rank):
            self._report(save, name, sign)

    def _share_names(self, names: Iterable[str]) -> None:
        """The curves take the open checkpoint's copies, since an earlier one's would keep megabytes alive."""
        copies = {name: name for name in names}
        self._curves = {copies.get(name, name): curve for name, curve in self._curves.items()}

    def _in_previous(self, tensors: Tensors) -> Tensors:
        """The same tensors in the last sound checkpoint, where they can be compared."""
        before: Tensors = self._previous[1] if self._previous else {}
        pairs = ((name, tensor, before[name]) for name, tensor in tensors.items() if name in before)
        return {name: old for name, tensor, old in pairs if old.shape == tensor.shape and _is_followed(old)}

    def _compare_wholes(self, number: int, model: Model, updates: list[Update]) -> None:
        assert self._previous is not None
        save, (earlier, before) = self._saves[number], self._previous
        if any(found.max_change or found.nans or found.infinities for found in updates):
            self._moving.add(number)
        if save.step is not None and earlier.step is not None and save.step > earlier.step:
            self._intervals[number] = save.step - earlier.step
            if updates and number not in self._moving:
                self._report(save, None, Sign("unchanged", None, f"no weight has changed since {earlier.name}"))
        for name, sign in judging.differences(model, before, earlier.name):
            self._report(save, name, sign)

    def _report(self, save: Save, tensor: str | None, sign: Sign) -> None:
        self._findings.append(RunFinding(sign.kind, save.name, save.step, tensor, sign.at, sign.message))

    def _final_findings(self) -> list[RunFinding]:
        """Only the whole run shows what never changes."""
        names = [save.name for save in self._saves]
        for name, curve in self._curves.items():
            if stillness := judging.stillness(name, curve, names, self._moving):
                number, sign = stillness
                self._report(self._saves[number], name, sign)
        kept = [finding for finding in self._findings if not self._is_about_a_mask(finding)]
        numbers = {name: number for number, name in enumerate(names)}
        return sorted(kept, key=lambda each: numbers[each.checkpoint])

    def _is_about_a_mask(self, finding: RunFinding) -> bool:
        return finding.kind == "infinity" and judging.is_mask(self._curves[str(finding.tensor)])
