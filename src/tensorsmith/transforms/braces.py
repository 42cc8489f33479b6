"""Globs with the shell's braces: `{q,k}_proj`, `layers.{0..3}`, `{00..12..4}`, `{a..d}`, and any nesting of them.

Unlike in the shell, a range may be one of several choices, as in the `{0..3,7}` that `inspect` prints, and a brace
in brackets is plain. Nothing is expanded, and nothing backtracks: each part of a glob takes the positions in a name
that the parts before it can reach, and gives those that it can. So a huge range or many groups cost little.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TypeAlias

from tensorsmith.errors import ArgumentError

_Positions: TypeAlias = Collection[int]
_Step: TypeAlias = Callable[[str, _Positions], _Positions]
_Part: TypeAlias = str | _Step  # a token, or a group

_TOKEN = re.compile(r"\[!?+\]?+[^\]]*+\]|[^*?\[{},]+|.", re.DOTALL)  # brackets end where fnmatch ends them
_NUMBER_RANGE = re.compile(r"(-?[0-9]{1,99})\.\.(-?[0-9]{1,99})(?:\.\.-?([0-9]{1,99}))?")
_LETTER_RANGE = re.compile(r"([a-zA-Z])\.\.([a-zA-Z])(?:\.\.-?([0-9]{1,99}))?")
_NUMBER = re.compile(r"-?[0-9]+")
_DEEPEST = 100


def _star(name: str, starts: _Positions) -> _Positions:
    return range(min(starts), len(name) + 1)


def _one_character(wildcard: str) -> _Step:
    matches = re.compile(fnmatch.translate(wildcard)).match
    return lambda name, starts: [start + 1 for start in starts if matches(name[start : start + 1])]


def _word(word: str) -> _Step:
    return lambda name, starts: [start + len(word) for start in starts if name.startswith(word, start)]


def _any_word(words: Collection[str]) -> _Step:
    lengths = set(map(len, words))

    def step(name: str, starts: _Positions) -> _Positions:
        spans = ((start, start + length) for start in starts for length in lengths)
        return {stop for start, stop in spans if stop <= len(name) and name[start:stop] in words}

    return step


def _between(first: int, last: int, stride: str | None) -> range:
    direction = 1 if first <= last else -1
    return range(first, last + direction, direction * (int(stride or 1) or 1))


def _any_number(first: str, last: str, stride: str | None) -> _Step:
    """A leading zero at either end pads every number to the longer end's width."""
    numbers, longest = _between(int(first), int(last), stride), max(len(first), len(last))
    width = longest if any(re.match("-?0.", end) for end in (first, last)) else 0

    def is_member(text: str) -> bool:
        return text != "-" and int(text) in numbers and text == str(int(text)).zfill(width)

    def step(name: str, starts: _Positions) -> _Positions:
        stops = set()
        for start in starts:
            if digits := _NUMBER.match(name, start, start + longest):
                stops.update([stop for stop in range(start + 1, digits.end() + 1) if is_member(name[start:stop])])
        return stops

    return step


def _range(text: str) -> _Step | None:
    if match := _NUMBER_RANGE.fullmatch(text):
        return _any_number(match[1], match[2], match[3])
    if match := _LETTER_RANGE.fullmatch(text):
        return _any_word(set(map(chr, _between(ord(match[1]), ord(match[2]), match[3]))))
    return None


def _is_wildcard(token: str) -> bool:
    return token in ("*", "?") or (token.startswith("[") and token != "[")


def _step(part: _Part) -> _Step:
    if not isinstance(part, str):
        return part
    if part == "*":
        return _star
    return _one_character(part) if _is_wildcard(part) else _word(part)


def _in_turn(parts: Iterable[_Part]) -> _Step:
    steps = list(map(_step, parts))

    def step(name: str, positions: _Positions) -> _Positions:
        for each in steps:
            positions = each(name, positions)
            if not positions:
                break
        return positions

    return step


def _plain_text(parts: Sequence[_Part]) -> str | None:
    words = [part for part in parts if isinstance(part, str) and not _is_wildcard(part)]
    return "".join(words) if len(words) == len(parts) else None


def _any_choice(choices: Sequence[Sequence[_Part]]) -> _Step:
    """Plain words are looked up together, since a folded name may list thousands of numbers."""
    words, steps = set(), []
    for parts in choices:
        text = _plain_text(parts)
        if text is None:
            steps.append(_in_turn(parts))
        elif sequence := _range(text):
            steps.append(sequence)
        else:
            words.add(text)
    if words:
        steps.append(_any_word(words))
    if len(steps) == 1:
        return steps[0]
    return lambda name, starts: {stop for step in steps for stop in step(name, starts)}


def _closed(choices: list[list[_Part]]) -> list[_Part]:
    """Braces around neither a comma nor a range are plain text."""
    if len(choices) > 1 or _range(_plain_text(choices[0]) or ""):
        return [_any_choice(choices)]
    return ["{", *choices[0], "}"]


def _parsed(glob: str) -> list[_Part]:
    parts: list[_Part] = []
    open_groups: list[list[list[_Part]]] = []  # the choices of each so far

    def current() -> list[_Part]:
        return open_groups[-1][-1] if open_groups else parts

    for token in _TOKEN.findall(glob):
        if token == "{":
            open_groups.append([[]])
        elif token == "," and open_groups:
            open_groups[-1].append([])
        elif token == "}" and open_groups:
            group = _closed(open_groups.pop())
            current().extend(group)
        else:
            current().append(token)
        if len(open_groups) > _DEEPEST:
            raise ArgumentError(f"the glob {glob[:40]!r}... has braces more than {_DEEPEST} deep")
    for choices in open_groups:  # which never closed, and so are plain text
        for number, choice in enumerate(choices):
            parts += ["," if number else "{", *choice]
    return parts


class Braced:
    def __init__(self, glob: str) -> None:
        parts = _parsed(glob)
        self._walk = _in_turn(parts)
        # With `*` for each group, which rules out most names at a regular expression's speed.
        outline = "".join(part if isinstance(part, str) and part != "[" else "*" for part in parts)
        self._may_match = re.compile(fnmatch.translate(outline)).match

    def matches(self, name: str) -> bool:
        return bool(self._may_match(name)) and len(name) in self._walk(name, (0,))
