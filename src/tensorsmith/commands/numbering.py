"""The numbers in tensors' names, which tell layers and experts apart."""

import re

_NUMBER = re.compile(r"(?<![^./_])[0-9]{1,9}(?![^./_])")  # a whole part of a name, unlike the 1 of `fc1`


def kind_of(name: str) -> str:
    """With `*` for each number, so that it is the same in every layer."""
    return _NUMBER.sub("*", name)


def layer_of(name: str) -> int | None:
    """Its first number."""
    match = _NUMBER.search(name)
    return int(match[0]) if match else None
