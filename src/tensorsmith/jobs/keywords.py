"""Checking the keywords of a public function, before a mistake in one can surface somewhere deep.

An option has the same name and type in every function that takes it, so one table serves them all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from numbers import Integral, Real
from types import NoneType
from typing import Any, ParamSpec, TypeVar

from tensorsmith.errors import ArgumentTypeError, suggestion

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    **dict.fromkeys(("root", "slice", "format", "quantize"), ((str, NoneType), "text")),
    **dict.fromkeys(("fill", "byte_order"), ((str,), "text")),
    **dict.fromkeys(("include", "exclude", "keep_dtype", "drop_metadata"), ((Iterable,), "a glob or a list of globs")),
    **dict.fromkeys(("rename", "permute"), ((Iterable,), "a rule like 'PATTERN=VALUE', a list of them or a mapping")),
    **dict.fromkeys(("rtol", "atol"), ((Real,), "a number")),
    "threads": ((Integral, NoneType), "an integer"),
    "metadata": ((Mapping, NoneType), "a mapping"),
}


def checking_keywords(
    options: Any = None,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """`options` is the TypedDict of what the function takes as `**options`."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        code, call = function.__code__, f"{function.__name__}()"
        known = {
            *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount],
            *(options.__optional_keys__ if options else ()),
        }

        @wraps(function)
        def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            for name, value in keywords.items():
                if name not in known:
                    hint = suggestion(name, known) or f" It has {', '.join(sorted(known))}."
                    raise ArgumentTypeError(f"{call} has no option {name!r}.{hint}")
                types, wanted = _TYPES.get(name.removesuffix("_a").removesuffix("_b"), ((object,), ""))
                if not isinstance(value, types):
                    raise ArgumentTypeError(f"in {call}, {name} must be {wanted}, not {value!r:.80}")
            return function(*arguments, **keywords)

        return checked

    return decorate
