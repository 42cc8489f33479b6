"""Putting checkpoints in the order of their steps, which their names or their contents state."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from tensorsmith.base.scope import Scope
from tensorsmith.commands.track.series import is_stray, series_in
from tensorsmith.commands.track.steps import Steps, read_names
from tensorsmith.errors import FormatError, StorageError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.containers import unwrapped
from tensorsmith.models.reading import read_model
from tensorsmith.storage.places import Place

_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num")
_TRAINER_STATE = "trainer_state.json"


class Save(NamedTuple):
    """One checkpoint of the run."""

    path: Place
    name: str  # its path, without the folders that all share
    step: int | None


def saves_of(sources: Sequence[Place], scope: Scope) -> tuple[list[Save], list[str]]:
    """In order, with notes on what was left out. A source is a checkpoint or a run's folder.

    A lone source may be a run in an archive, which stays open in `scope`.
    """
    if len(sources) == 1 and not Input(sources[0], scope).is_folder:
        sources = [unwrapped(Input(sources[0], scope)).path]
    places, optional, strays, passed_over = list[Place](), set[Place](), list[Place](), list[Place]()
    for source in sources:
        with Scope() as looking:
            given = Input(source, looking)
            if series := series_in(given):
                places += [*series.members, *series.unnumbered]
                optional.update(set(series.unnumbered).difference(sources))
                passed_over += [other for other in series.others if other not in sources]
            elif is_stray(given):
                strays.append(source)
            else:
                places.append(source)
    if not places:  # so it is the optimizers that are meant, say
        places, strays = strays, []
    saves = _ordered(list(dict.fromkeys(places)))
    stepless = [save for save in saves if save.step is None and save.path in optional]
    passed_over += [save.path for save in stepless]
    reasons = {"which are no whole models": strays, "beside the series. To follow one too, name it": passed_over}
    notes = [f"{some_of([path.name for path in paths], 8)}, {reason}" for reason, paths in reasons.items() if paths]
    return [save for save in saves if save not in stepless], notes


def _ordered(places: list[Place]) -> list[Save]:
    """One without a number keeps its position, so that a base model can come first and a final one last."""
    names = _short_names(places)
    keys, steps, is_guess = read_names(names)
    if is_guess or None in steps:
        stated = _completed(steps, [_stated_step(place) for place in places])
        if _distinct(stated) >= len(set(keys) - {None}) and stated != steps:
            keys, steps = [None if step is None else (step,) for step in stated], stated
    numbered = iter(sorted((key, number) for number, key in enumerate(keys) if key is not None))
    order = [number if key is None else next(numbered)[1] for number, key in enumerate(keys)]
    return [Save(places[number], names[number], steps[number]) for number in order]


def _short_names(places: Sequence[Place]) -> list[str]:
    paths = [re.split(r"[/\\]", str(place).rstrip("/")) for place in places]
    folders = zip(*(parts[:-1] for parts in paths), strict=False)
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, folders))
    return ["/".join(parts[shared:]) for parts in paths]


def _distinct(steps: Steps) -> int:
    return len(set(steps) - {None})


def _completed(named: Steps, stated: Steps) -> Steps:
    """The two are mixed only where they are seen to agree, since a name may count epochs or saves."""
    pairs = list(zip(named, stated, strict=True))
    both = [pair for pair in pairs if None not in pair]
    if both and all(by_name == by_content for by_name, by_content in both):
        return [by_name if by_content is None else by_content for by_name, by_content in pairs]
    return stated


def _stated_step(place: Place) -> int | None:
    with Scope() as scope:
        source = Input(place, scope)
        try:
            has_state = _TRAINER_STATE in source.names
            values = source.child(_TRAINER_STATE).json() if has_state else read_model(source).metadata
        except (FormatError, StorageError):  # which is reported when it is read
            return None
        texts = (str(values.get(key)) for key in _STEP_KEYS) if isinstance(values, dict) else ()
        return next((int(text) for text in texts if re.fullmatch("[0-9]{1,18}", text)), None)
