"""What counts as a finding. The thresholds are wide, since a healthy run must have none."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from math import inf, prod, sqrt
from statistics import median
from typing import NamedTuple

from tensorsmith.base.layout import Shape, unravel
from tensorsmith.base.text import figure
from tensorsmith.base.units import counted
from tensorsmith.commands.track.curves import Curve, Point
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats.names import is_state_tensor
from tensorsmith.models.layers import is_computed
from tensorsmith.streaming.updates import Update

_JUMP = 10  # times the recent updates. Warming up the learning rate gives about 3
_JUMP_OF_FEW_VALUES, _FEW_VALUES = 1000, 16  # whose updates are often near zero by chance
_RECENT_UPDATES = 3  # that an update is compared with
_LEAST_STILL_UPDATES = 2  # without a change, for a tensor to count as stopped
_LEAST_JUMP = 1e-3  # of the norm. The first updates of a run are smaller, and rounding makes them erratic
_TIMES_THE_LARGEST = 3  # of all its updates, which a restart of the learning rate only returns to
_LEAST_PACE = 3  # times the other tensors'. One whose gradient was near zero may only be catching up
_LEAST_EXPLODED_VALUE = 1  # what starts near zero grows many times over in a healthy run
# Beside the optimizers' moments. It is noisy or constant by nature.
_STATE = (
    r"(?i)(^|[._/])(optim(i[sz]ers?)?|opt_state|(lr_)?schedulers?|scaler|callbacks|loops)([._/]|$)"
    r"|(running|moving)_(mean|var)"
)


class Sign(NamedTuple):
    """A finding, without its checkpoint and tensor."""

    kind: str
    at: Shape | None  # the index of the value
    message: str
    ratio: float = inf  # of a jump

    @property
    def rank(self) -> tuple[float, str]:
        """The gravest is the least."""
        return -self.ratio, self.kind


def is_learnt(name: str) -> bool:
    """Only such a tensor is expected to change, and steadily."""
    return not (is_state_tensor(name) or is_computed(name) or re.search(_STATE, name))


def differences(now: Checkpoint, before: Checkpoint, earlier: str) -> Iterator[tuple[str | None, Sign]]:
    """In names and shapes. Formats differ on whether they keep every name of a tied tensor."""
    if before and not any(name in now for name in before):
        advice = "If it is the same model, make them agree with --root or --rename"
        yield None, Sign("missing", None, f"it has no tensor's name in common with {earlier}. {advice}")
        return
    tied = {name for names in before.ties if any(name in now for name in names) for name in names}
    for name, old in before.items():
        if name in now and now[name].shape != old.shape and is_learnt(name):
            yield name, Sign("shape", None, f"its shape is {list(now[name].shape)}, and was {list(old.shape)}")
        elif name not in now and name not in tied and is_learnt(name):
            yield name, Sign("missing", None, f"it is gone, and was in {earlier}")


def signs(
    found: Mapping[str, Update], curves: Mapping[str, Curve], number: int, intervals: Sequence[int | None]
) -> Iterator[tuple[str, Sign]]:
    """The curves have their points at `number` already. `intervals` has the steps that led to each checkpoint."""
    usual = {name: _usual_update(curves[name], number, intervals) for name in found if is_learnt(name)}
    paces = [update / sqrt(prod(curves[name].shape)) for name, update in usual.items() if update]
    pace = median(paces or [0])  # how far the model's values have been moving
    for name, update in found.items():
        curve = curves[name]
        now, previous = curve.at(number), curve.last_before(number)
        if update.nans or update.infinities:
            yield from ((name, sign) for sign in _not_finite(curve.shape, update, previous))
        elif name in usual and now and previous and (jump := _jump(curve, now, previous, usual[name], pace)):
            ratio, text = jump
            message = f"{text}; this value moved most, by {figure(update.max_change)}"
            yield name, Sign("jump", unravel(update.max_change_at, curve.shape), message, ratio)


def _not_finite(shape: Shape, found: Update, previous: Point | None) -> Iterator[Sign]:
    """Only where it starts. An infinity that turns into NaN is the same event."""
    values = counted(prod(shape), "value")
    was_nan, was_infinite = (previous.nan, previous.inf) if previous else (0, 0)
    if found.nans and not was_nan:
        yield Sign("nan", unravel(found.first_nan, shape), f"the first of {found.nans:,} NaN in {values}")
    # A lone infinity at the start is a best loss so far.
    if found.infinities and not (was_nan or was_infinite) and (previous or prod(shape) > 1):
        count = counted(found.infinities, "infinity", "infinities")
        yield Sign("infinity", unravel(found.first_infinity, shape), f"the first of {count} in {values}")


def _usual_update(curve: Curve, number: int, intervals: Sequence[int | None]) -> float | None:
    """The largest of the recent ones, each stretched to this interval if that is longer."""

    def stretched(earlier: int, update: float) -> float:
        now, then = intervals[number], intervals[earlier]
        return update * max(1, now / then) if now and then else update

    updates = (stretched(earlier, point.update) for earlier, point in curve.before(number) if point.update)
    return max(islice(updates, _RECENT_UPDATES), default=None)


def _jump(curve: Curve, now: Point, previous: Point, usual: float | None, pace: float) -> tuple[float, str] | None:
    """Its ratio, and what happened in words. Without earlier updates, only the norm can tell."""
    if not now.update:
        return None
    size = prod(curve.shape)
    factor = _JUMP if size >= _FEW_VALUES else _JUMP_OF_FEW_VALUES
    if usual is not None:
        own_bounds = factor * usual, _TIMES_THE_LARGEST * curve.largest_update, _LEAST_JUMP * previous.norm
        if now.update > max(*own_bounds, _LEAST_PACE * pace * sqrt(size)):
            return now.update / usual, f"its update is {figure(now.update / usual)} times the recent ones"
        return None
    has_exploded = now.norm > factor * previous.norm > 0 and now.max_abs >= _LEAST_EXPLODED_VALUE
    has_collapsed = factor * now.norm < previous.norm
    if has_exploded or has_collapsed:
        return now.update / previous.norm, f"its norm went from {figure(previous.norm)} to {figure(now.norm)}"
    return None


def is_mask(curve: Curve) -> bool:
    """It has infinities beside other values, and never changes."""
    return curve.is_constant and all(0 < point.inf < prod(curve.shape) for point in curve.points() if point)


def stillness(name: str, curve: Curve, saves: Sequence[str], moving: Collection[int]) -> tuple[int, Sign] | None:
    """If it has stopped for good, with the checkpoint's number. At those in `moving`, other tensors changed."""
    points = {number: point for number, point in enumerate(curve.points()) if point}
    if not is_learnt(name) or 0 in curve.shape or any(point.nan or point.inf for point in points.values()):
        return None
    if curve.is_constant:
        cause = f". In {curve.dtype}, its updates may be rounded away" if curve.dtype.itemsize == 2 else ""
        return max(points), Sign("unchanged", None, f"it has never changed since {saves[min(points)]}{cause}")
    last = max(number for number, point in points.items() if point.update != 0)
    still = [number for number in points if number > last and number in moving]
    # A vector in 16 bits stops by itself as the learning rate falls.
    if len(curve.shape) > 1 and len(still) >= _LEAST_STILL_UPDATES:
        return still[0], Sign("unchanged", None, f"it has stopped changing after {saves[last]}")
    return None
