"""Folds the names of repeated layers into one, such as `layers.{0..31}.mlp.weight`, which is a glob for just those."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from typing import Generic, NamedTuple, TypeAlias, TypeVar

Traits = TypeVar("Traits", bound=Hashable)
# The start of a name, its end that is a glob already, its traits and its members.
_Row: TypeAlias = tuple[str, str, Traits, Sequence[str]]

FOLDABLE_NUMBER = "0|[1-9][0-9]{0,8}"  # a set of numbers has no way to spell a leading zero
# The last number that is a whole part of a name, so that `fc1` and `fc2` stay apart, with what is around it.
_LAST_NUMBER = re.compile(rf"(.*[./_]|)({FOLDABLE_NUMBER})([./_].*|)", re.DOTALL)
_SPECIAL = re.compile(r"[*?\[{]")  # to a glob, where brackets make them plain


class Fold(NamedTuple, Generic[Traits]):
    name: str
    traits: Traits
    members: Sequence[str]  # the names that it stands for


def as_set(numbers: list[int]) -> str:
    """In the shell's notation, nearly: `{0..3,7}`."""
    if len(numbers) <= 1:
        return "".join(map(str, numbers))
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return "{" + ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "}"


def naturally(name: str) -> list[str]:
    """A key that sorts `layers.2` before `layers.10`. A folded name sorts as its first."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"\{?([0-9]+)", name)]


def _escaped(name: str) -> str:
    return _SPECIAL.sub(r"[\g<0>]", name) if _SPECIAL.search(name) else name


def _with_last_number_folded(rows: Iterable[_Row[Traits]]) -> list[_Row[Traits]]:
    # By all that is around the number. Without one, None is before it, since "" is before that of `0.weight`.
    groups: dict[tuple[str | None, str, str, Traits], tuple[list[int], list[str]]] = defaultdict(lambda: ([], []))
    for start, end, traits, members in rows:
        if match := _LAST_NUMBER.fullmatch(start):
            before, number, after = match.groups()
            numbers, names = groups[before, after, end, traits]
            numbers.append(int(number))
        else:
            _, names = groups[None, start, end, traits]
        names += members
    return [
        (before or "", as_set(numbers) + _escaped(after) + end, traits, names)
        for (before, after, end, traits), (numbers, names) in groups.items()
    ]


def fold(entries: Iterable[tuple[str, Traits]]) -> list[Fold[Traits]]:
    """Names fold only if their traits are equal, and a folded name stands for exactly its members."""
    rows = _with_last_number_folded((name, "", traits, (name,)) for name, traits in entries)
    while any(start for start, *_ in rows):
        rows = _with_last_number_folded(rows)
    return [Fold(glob if len(members) > 1 else members[0], traits, members) for _, glob, traits, members in rows]
