"""Running an operation of the engine's array library on tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsmith.core.export import is_readonly
from tensorsmith.core.intake import asarray
from tensorsmith.core.tensor import Tensor, materialized
from tensorsmith.engines.base import Engine
from tensorsmith.errors import ArgumentError, BoundsError, TensorsmithError

# These take their arrays as one sequence.
_JOINING = frozenset({"concatenate", "concat", "stack", "hstack", "vstack", "dstack", "column_stack"})


def _as_arrays(value: object) -> Any:
    if isinstance(value, Tensor):
        return value.numpy()
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_as_arrays, value))
    return value


def run(
    engine: Engine, name: str, inputs: Sequence[object], parameters: Mapping[str, object]
) -> Tensor | tuple[Tensor, ...]:
    """The results have no owner, and share memory with nothing."""
    operation, arguments = engine.operation(name), _as_arrays(list(inputs))
    if name in _JOINING and not (len(arguments) == 1 and isinstance(arguments[0], list | tuple)):
        arguments = [arguments]
    try:
        results = operation(*arguments, **{key: _as_arrays(value) for key, value in parameters.items()})
    except TensorsmithError:
        raise
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise (BoundsError if isinstance(error, IndexError) else ArgumentError)(f"{name} failed: {error}") from error

    def own(result: Any) -> Tensor:
        tensor = asarray(result)
        is_given = any(result is argument for argument in arguments)
        is_view = getattr(result, "base", None) is not None or is_readonly(tensor)
        return materialized(tensor, engine) if is_given or is_view else tensor

    if results is None:  # it worked in place
        return ()
    return tuple(map(own, results)) if isinstance(results, list | tuple) else own(results)
