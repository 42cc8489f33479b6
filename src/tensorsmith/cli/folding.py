"""Folds the names of repeated layers into one, such as `layers.{0..31}.mlp.weight`, which is a glob for just those."""

import re
from collections.abc import Hashable, Iterable
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

Traits = TypeVar("Traits", bound=Hashable)

# The last number that is a whole part of a name, so that `fc1` and `fc2` stay apart, with what is around it.
_LAST_NUMBER = re.compile(r"(.*[./_]|)(0|[1-9][0-9]{0,8})([./_].*|)", re.DOTALL)
_SPECIAL = re.compile(r"[*?\[{]")  # to a glob, where brackets make them plain


class Fold(NamedTuple, Generic[Traits]):
    name: str
    traits: Traits
    members: int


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
    return _SPECIAL.sub(lambda match: f"[{match[0]}]", name)


def _unescaped(glob: str) -> str:
    return re.sub(r"\[(.)]", r"\1", glob) if "[" in glob else glob


def fold(entries: Iterable[tuple[str, Traits]]) -> list[Fold[Traits]]:
    """Names fold only if their traits are equal, and a folded name stands for exactly its members."""
    # A row is the start of a name, its end that is folded already, its traits and its members.
    rows: Iterable[tuple[str, str, Traits, int]] = ((_escaped(name), "", traits, 1) for name, traits in entries)
    while True:  # each round folds the innermost number that is left
        groups: dict[tuple[str | None, str, str, Traits, int], list[int]] = {}
        for start, end, traits, members in rows:
            if match := _LAST_NUMBER.fullmatch(start):
                before, number, after = match.groups()
                groups.setdefault((before, after, end, traits, members), []).append(int(number))
            else:
                groups[None, start, end, traits, members] = []  # "" would be the start of `0.weight`
        rows = [
            (before or "", as_set(numbers) + after + end, traits, members * (len(numbers) or 1))
            for (before, after, end, traits, members), numbers in groups.items()
        ]
        if not any(start for start, *_ in rows):
            return [Fold(glob if count > 1 else _unescaped(glob), traits, count) for _, glob, traits, count in rows]
