"""What the names of checkpoints say of their order and their steps."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from tensorsmith.formats.names import WEIGHTS

Steps: TypeAlias = list[int | None]
Key: TypeAlias = tuple[float, ...]

_NUMBER = r"\d{1,18}(?:\.\d+)?(?:[kmb](?![a-z]))?"
_UNITS = {"k": 1e3, "m": 1e6, "b": 1e9}
_STEP = r"(?:global_?)?steps?|iter(?:ation)?s?|updates?|ba|batch"
_STAGE, _EPOCH, _SAVE = r"stage|phase", r"epochs?|ep", r"checkpoint|ckpt"
_METRIC = r"(loss|acc(uracy)?|score|ppl|val|wer|bleu|fid|map|lr)[a-z]*[-_=]*[\d.]+(e[-+]?\d+)?"


class Numbering(NamedTuple):
    """For each name. Both are None for one that has no number."""

    keys: list[Key | None]  # to sort by
    steps: Steps
    is_guess: bool = False  # whether several unlabelled numbers differ


def _value(text: str) -> float:
    return float(text.rstrip("kmb")) * _UNITS.get(text[-1], 1)


def _whole(value: float | None) -> int | None:
    return round(value) if value is not None and value.is_integer() else None


def _labelled(label: str, name: str) -> float | None:
    """As in `step-500`, or else in `500steps`."""
    texts = re.findall(rf"(?<![a-z])(?:{label})[-_=. ]?({_NUMBER})", name)
    texts = texts or re.findall(rf"({_NUMBER})[-_]?(?:{label})(?![a-z])", name)
    return _value(texts[-1]) if texts else None


def _counters(name: str) -> Key:
    return tuple(map(_value, re.findall(_NUMBER, name)))


def read_names(names: Sequence[str]) -> Numbering:
    plain = [re.sub(_METRIC, "", WEIGHTS.sub("", name).lower()) for name in names]
    for label in (_STEP, _SAVE, _EPOCH):
        values = [_labelled(label, name) for name in plain]
        known = [value for value in values if value is not None]
        # A step may repeat, as when it is counted anew in each epoch. Any other label must tell all apart.
        if len(set(known)) > 1 and (label == _STEP or len(set(known)) == len(known)):
            return Numbering(_keys_by(values, plain), list(map(_whole, values)))
    return _by_position(plain)


def _keys_by(values: list[float | None], names: list[str]) -> list[Key | None]:
    numbered = [name for name, value in zip(names, values, strict=True) if value is not None]
    outer = [label for label in (_STAGE, _EPOCH) if all(_labelled(label, name) is not None for name in numbered)]
    return [
        None if value is None else (*(_labelled(label, name) or 0 for label in outer), value, *_counters(name))
        for name, value in zip(names, values, strict=True)
    ]


def _by_position(names: list[str]) -> Numbering:
    """All the numbers from left to right, as in a date, for the names of the commonest form."""
    forms = [re.sub(_NUMBER, "*", name) for name in names]
    commonest = Counter(form for form in forms if "*" in form).most_common(1)
    usual = {form for form, count in commonest if count > 1}
    keys = [_counters(name) if form in usual else None for name, form in zip(names, forms, strict=True)]
    in_order = sorted(filter(None, keys))
    varying = [number for number, column in enumerate(zip(*in_order, strict=False)) if len(set(column)) > 1]
    # The last number that varies is the step, if it always grows.
    is_step = bool(varying) and all(a[varying[-1]] < b[varying[-1]] for a, b in pairwise(in_order))
    steps = [_whole(key[varying[-1]]) if key and is_step else None for key in keys]
    return Numbering(keys, steps, is_guess=len(varying) > 1)
