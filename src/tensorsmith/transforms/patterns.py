"""Globs over names, and what to say when one matches nothing."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice

from tensorsmith.base.text import printable
from tensorsmith.errors import ArgumentError, some_of, suggestion
from tensorsmith.models.model import Miss

_MOST_CHOICES_TRIED = 32  # each takes a pass over the names


def _with_braces(glob: str) -> Callable[[str], bool]:
    from tensorsmith.transforms.braces import Braced

    return Braced(glob).matches


def matcher(*globs: str) -> Callable[[str], bool]:
    """`*` crosses dots. A name always matches itself, and braces match as text besides what they stand for."""
    expression = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
    braced = [_with_braces(glob) for glob in globs if "{" in glob]

    def matches(name: str) -> bool:
        if name in globs or expression.match(name):
            return True
        return bool(braced) and any(each(name) for each in braced)

    if any("\\" in glob for glob in globs):  # as a listing spells the characters that it can't print
        return lambda name: matches(name) or (not name.isprintable() and matches(printable(name)))
    return matches


def choices_in(glob: str) -> Iterator[tuple[str, str]]:
    """Each word of a `{q,k}`, with the glob that has only that one there. Numbers are often a range's, and left out."""
    choices = (
        (word, glob[: group.start()] + word + glob[group.end() :])
        for group in re.finditer(r"(?<!\[)\{([^{}\[\]]*,[^{}\[\]]*)\}", glob)
        for word in group[1].split(",")
        if re.search("[a-zA-Z]", word) and ".." not in word
    )
    return islice(choices, _MOST_CHOICES_TRIED)


def no_match(names: Collection[str], option: str, glob: str, where: str) -> str:
    wider = f"*{glob.strip('*')}*"
    hint = f" Did you mean {wider!r}?" if any(map(matcher(wider), names)) else suggestion(glob, names)
    listing = f" The names are {some_of(list(names))}." if names else ""
    return f"{where}{option} {glob!r} matches no tensor.{hint or listing}"


def require_matches(names: Collection[str], option: str, globs: Sequence[str], where: str) -> None:
    for glob in globs:
        if not any(map(matcher(glob), names)):
            raise ArgumentError(no_match(names, option, glob, where))


def noted(note: str) -> Miss:
    """A miss that is no error, so that one list of patterns can serve many files."""
    return Miss(False, lambda: note)


class Misses:
    """What the user's patterns found over several sources. A pattern counts as missed only if it is in all."""

    def __init__(self) -> None:
        self._by_pattern: dict[tuple[str, str], Miss | None] = {}

    def add(self, misses: Iterable[tuple[tuple[str, str], Miss | None]]) -> None:
        for key, miss in misses:
            self._by_pattern[key] = miss and self._by_pattern.get(key, miss)

    def refuse_errors(self) -> None:
        for miss in self._by_pattern.values():
            if miss and miss.is_error:
                raise ArgumentError(miss.explain())

    def notes(self, keys: Collection[tuple[str, str]]) -> list[str]:
        return [miss.explain() for key, miss in self._by_pattern.items() if miss and key in keys]
