"""Giving a public function its options: in its signature and its help, and checked before a mistake can go deep."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from numbers import Real
from typing import Any, ParamSpec, TypeVar

from tensorsmith.errors import ArgumentTypeError, suggestion
from tensorsmith.jobs import values
from tensorsmith.jobs.options import OPTIONS, Option, declared
from tensorsmith.jobs.values import Kind

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# For the keywords that only one function has.
_KINDS_BY_ANNOTATION = {
    "str": Kind(None, "value", (str,), "text"),
    "str | None": values.TEXT,
    "float": Kind(None, "value", (Real,), "a number"),
}
_OF_TORCH_LOAD = {
    "map_location": " Leave it out: tensors are read to the CPU.",
    "weights_only": " Leave it out: no file's code is ever run.",
}


def _signature(function: Callable[..., object], options: Mapping[str, Option]) -> inspect.Signature:
    own = inspect.signature(function)
    parameters = [each for each in own.parameters.values() if each.kind != each.VAR_KEYWORD]
    for name, option in options.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.kind.default))
    return own.replace(parameters=parameters)


def _kind_of(parameter: inspect.Parameter) -> Kind:
    """An option of one side of a comparison, such as `root_a`, has the kind of the shared one."""
    option = OPTIONS.get(parameter.name.removesuffix("_a").removesuffix("_b"))
    return option.kind if option else _KINDS_BY_ANNOTATION.get(parameter.annotation, values.ANY)


def _check(call: str, known: Mapping[str, inspect.Parameter], keywords: Mapping[str, object]) -> None:
    for name, value in keywords.items():
        if name not in known:
            hint = _OF_TORCH_LOAD.get(name) or suggestion(name, known) or f" It has {', '.join(sorted(known))}."
            raise ArgumentTypeError(f"{call} has no option {name!r}.{hint}")
        kind = _kind_of(known[name])
        if not isinstance(value, kind.types):
            raise ArgumentTypeError(f"in {call}, {name} must be {kind.wanted}, not {value!r:.80}")


def taking(*groups: Any) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """`groups` are the TypedDicts of what the function takes as `**options`."""
    options = declared(*groups)

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = _signature(function, options)

        @wraps(function)
        def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            _check(f"{function.__name__}()", signature.parameters, keywords)
            return function(*arguments, **keywords)

        listing = "".join(f"\n    {name}: {option.help}" for name, option in options.items())
        checked.__doc__ = inspect.cleandoc(function.__doc__ or "") + (f"\n\nOptions:{listing}" if options else "")
        checked.__signature__ = signature  # type: ignore[attr-defined]
        return checked

    return decorate
