"""Putting checkpoints in the order of their steps, which their names or their contents state."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from tensorsmith.base.scope import Scope
from tensorsmith.commands.track.series import is_stray, series_in
from tensorsmith.errors import FormatError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import WEIGHTS
from tensorsmith.models.reading import read_model
from tensorsmith.storage.places import Place

Steps: TypeAlias = list[int | None]

_COUNT = r"(\d+(?:k(?![a-z]))?)"
# What may stand before a number in a name. The first that tells the checkpoints apart counts.
_EPOCH = r"epoch|ep"
_LABELS = (r"(?:global_?)?steps?|iter(?:ation)?s?|updates?|ba", r"checkpoint|ckpt", _EPOCH)
_BARE_NUMBER = rf"(?<![\d.]){_COUNT}(?![\da-z]|\.\d)|(?<=[a-z]\.){_COUNT}(?![\da-z])"
_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num")
_TRAINER_STATE = "trainer_state.json"


class Save(NamedTuple):
    """One checkpoint of the run."""

    path: Place
    name: str  # its path, without the folders that all share
    step: int | None


def saves_of(sources: Sequence[Place]) -> tuple[list[Save], list[str]]:
    """In order, with notes on what was left out. A source is a checkpoint or a run's folder."""
    places, optional, strays, passed_over = list[Place](), set[Place](), list[Place](), list[Place]()
    for source in sources:
        with Scope() as scope:
            if series := series_in(given := Input(source, scope)):
                places += [*series.members, *series.unnumbered]
                optional.update(set(series.unnumbered).difference(sources))
                passed_over += [other for other in series.others if other not in sources]
            else:
                (strays if is_stray(given) else places).append(source)
    if not places:  # so it is the optimizers that are meant, say
        places, strays = strays, []
    saves = _ordered(list(dict.fromkeys(places)))
    stepless = [save for save in saves if save.step is None and save.path in optional]
    passed_over += [save.path for save in stepless]
    reasons = {"which are no whole models": strays, "beside the series. To follow one too, name it": passed_over}
    notes = [f"{some_of([path.name for path in paths], 8)}, {reason}" for reason, paths in reasons.items() if paths]
    return [save for save in saves if save not in stepless], notes


def _ordered(places: list[Place]) -> list[Save]:
    """One without a step keeps its position, so that a base model can come first and a final one last."""
    names = _short_names(places)
    steps = _steps_in(names)
    if None in steps:
        steps = _completed(steps, [_stated_step(place) for place in places])
    saves = list(map(Save, places, names, steps))
    numbered = [save for save in saves if save.step is not None]
    epochs = [_labelled(_EPOCH, save.name) for save in numbered]
    # Some trainers count the steps anew in each epoch.
    keys = [(0 if None in epochs else epoch, save.step) for epoch, save in zip(epochs, numbered, strict=True)]
    in_order = iter(numbered[number] for number in sorted(range(len(keys)), key=keys.__getitem__))
    return [save if save.step is None else next(in_order) for save in saves]


def _short_names(places: Sequence[Place]) -> list[str]:
    paths = [re.split(r"[/\\]", str(place).rstrip("/")) for place in places]
    folders = zip(*(parts[:-1] for parts in paths), strict=False)
    shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, folders))
    return ["/".join(parts[shared:]) for parts in paths]


def _as_count(text: str) -> int:
    return int(text[:-1]) * 1000 if text[-1] in "kK" else int(text)


def _labelled(label: str, name: str) -> int | None:
    counts = re.findall(rf"(?i)(?<![a-z])(?:{label})[-_=. ]?{_COUNT}", name)
    return _as_count(counts[-1]) if counts else None


def _steps_in(names: list[str]) -> Steps:
    """A labelled number, or else the number that differs most among the names."""
    for label in _LABELS:
        steps = [_labelled(label, name) for name in names]
        if _distinct(steps) > 1:
            return steps
    found = [re.findall(_BARE_NUMBER, WEIGHTS.sub("", name), re.IGNORECASE) for name in names]
    numbers = [[_as_count("".join(groups)) for groups in each] for each in found]
    columns: list[Steps] = [
        [each[-from_end] if from_end <= len(each) else None for each in numbers]
        for from_end in range(1, max(map(len, numbers)) + 1)
    ]
    return max(columns, key=_distinct, default=[None for _ in names])


def _distinct(steps: Steps) -> int:
    return len(set(steps) - {None})


def _completed(named: Steps, stated: Steps) -> Steps:
    """The two are mixed only where they are seen to agree, since a name may count epochs or saves."""
    pairs = list(zip(named, stated, strict=True))
    both = [pair for pair in pairs if None not in pair]
    if both and all(by_name == by_content for by_name, by_content in both):
        return [by_name if by_content is None else by_content for by_name, by_content in pairs]
    return stated if _distinct(stated) >= _distinct(named) else named


def _stated_step(place: Place) -> int | None:
    with Scope() as scope:
        source = Input(place, scope)
        try:
            has_state = _TRAINER_STATE in source.names
            values = source.child(_TRAINER_STATE).json() if has_state else read_model(source).metadata
        except FormatError:  # which is reported when it is read
            return None
        texts = (str(values.get(key)) for key in _STEP_KEYS) if isinstance(values, dict) else ()
        return next((int(text) for text in texts if re.fullmatch("[0-9]{1,18}", text)), None)
