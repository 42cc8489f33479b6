"""Finding an array operation by name, in NumPy or in a library that mirrors it."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

from tensorsmith.errors import ArgumentError, suggestion

_FAMILIES = ("", "linalg", "fft")
# Functions that touch files, settings or the terminal instead of arrays.
_NOT_OPERATIONS = re.compile(
    r"(load|save|show_|set_?(print|err|bufsize)|get_?(print|err|bufsize|include)|printoptions|info$|test$"
    r"|(gen)?from(txt|file|regex|buffer))"
)


@cache
def _operations(library: Any) -> dict[str, Callable[..., Any]]:
    import numpy

    found = {}
    for family in _FAMILIES:
        module, names = (getattr(each, family) if family else each for each in (library, numpy))
        for name in names.__all__:
            function = vars(module).get(name)
            if callable(function) and not isinstance(function, type) and not _NOT_OPERATIONS.match(name):
                found[f"{family}.{name}" if family else name] = function
    return found


def find_operation(library: Any, name: str) -> Callable[..., Any]:
    if name not in (known := _operations(library)):
        raise ArgumentError(f"{library.__name__} has no operation {name!r}.{suggestion(name, known)}")
    return known[name]
