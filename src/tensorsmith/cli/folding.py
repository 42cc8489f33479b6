"""Folds the names of repeated layers into one, such as `layers.{0..31}.mlp.weight`."""

import re
from collections.abc import Hashable, Iterable
from itertools import groupby
from typing import NamedTuple

# A number that is a whole part of a name, so that `fc1` and `fc2` stay apart.
_NUMBER = re.compile(r"(?<![^./_])(0|[1-9][0-9]{0,8})(?![^./_])")


class Fold(NamedTuple):
    name: str
    members: list[int]  # positions in the list that was folded


def _as_set(numbers: list[int]) -> str:
    """In the shell's notation, nearly: `{0..3,7}`."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return "{" + ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "}"


def fold(entries: Iterable[tuple[str, Hashable]]) -> list[Fold]:
    """Names fold only if their traits are equal, and a folded name stands for exactly its members."""
    rows = [(tuple(_NUMBER.split(name)), traits, [position]) for position, (name, traits) in enumerate(entries)]
    longest = max((len(parts) for parts, _, _ in rows), default=0)
    for at in reversed(range(1, longest, 2)):  # the numbers, innermost first
        groups: dict[Hashable, list[tuple[tuple[str, ...], Hashable, list[int]]]] = {}
        for row in rows:
            parts, traits, _ = row
            groups.setdefault((parts[:at], parts[at + 1 :], traits), []).append(row)
        rows = []
        for group in groups.values():
            parts, traits, members = group[0]
            if len(group) > 1:
                parts = (*parts[:at], _as_set([int(row[0][at]) for row in group]), *parts[at + 1 :])
                members = [member for row in group for member in row[2]]
            rows.append((parts, traits, members))
    return [Fold("".join(parts), members) for parts, _, members in rows]
