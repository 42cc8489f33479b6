"""Running an operation of the engine's array library on tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DType
from tensorsmith.engines.base import Engine
from tensorsmith.errors import ArgumentError, BoundsError, MemoryLimitError, TensorsmithError
from tensorsmith.exchange.export import is_readonly, to_array
from tensorsmith.exchange.intake import deferred_array
from tensorsmith.streaming.reading import materialized

# These take their arrays as one sequence.
_JOINING = frozenset({"concatenate", "concat", "stack", "hstack", "vstack", "dstack", "column_stack"})


def _as_arrays(value: object, engine: Engine) -> Any:
    if isinstance(value, Tensor):
        return to_array(value, engine)
    if isinstance(value, DType):
        return value.numpy()
    if isinstance(value, list | tuple):
        return (tuple if isinstance(value, tuple) else list)(_as_arrays(part, engine) for part in value)
    return value


def _call(engine: Engine, name: str, arguments: list[Any], keywords: Mapping[str, Any]) -> Any:
    operation = engine.operation(str(name))
    if name in _JOINING and not (len(arguments) == 1 and isinstance(arguments[0], list | tuple)):
        arguments = [arguments]
    try:
        with engine.current():
            return operation(*arguments, **keywords)
    except TensorsmithError:
        raise
    except IndexError as error:
        raise BoundsError(f"{name} failed: {error}") from error
    except MemoryError as error:
        raise MemoryLimitError(f"{name} failed: {error}") from error
    except (ValueError, TypeError, ArithmeticError) as error:
        raise ArgumentError(f"{name} failed: {error}") from error


def run(
    engine: Engine, name: str, inputs: Sequence[object], parameters: Mapping[str, object]
) -> Tensor | tuple[Tensor, ...]:
    """The results have no owner, and share memory with nothing."""
    arguments = _as_arrays(list(inputs), engine)
    keywords = {key: _as_arrays(value, engine) for key, value in parameters.items()}
    results = _call(engine, name, arguments, keywords)

    def own(result: Any) -> Tensor:
        with engine.current():
            tensor = as_tensor(deferred_array(result, None, preferred=engine)[0])
        is_given = any(result is argument for argument in (*arguments, *keywords.values()))
        is_view = getattr(result, "base", None) is not None or is_readonly(tensor)
        return materialized(tensor, engine) if is_given or is_view or tensor.device != engine.device else tensor

    if results is None:  # it worked in place
        return ()
    return tuple(map(own, results)) if isinstance(results, list | tuple) else own(results)


def run_into(
    engine: Engine, name: str, inputs: Sequence[object], parameters: Mapping[str, object], out: object
) -> None:
    """The library writes to `out` itself where the operation can, since `where=` and accumulators depend on it."""
    targets: list[Any] = list(out) if isinstance(out, list | tuple) else [out]
    if not all(isinstance(target, Tensor) and not is_readonly(target) for target in targets):
        raise ArgumentError("out must be a writable tensor, or a sequence of them")
    arrays = tuple(to_array(target, engine, copy=False) for target in targets)
    keywords = {key: _as_arrays(value, engine) for key, value in parameters.items()}
    keywords["out"] = arrays[0] if len(arrays) == 1 else arrays
    try:
        _call(engine, name, _as_arrays(list(inputs), engine), keywords)
        return
    except ArgumentError as error:
        if "keyword argument 'out'" not in str(error):
            raise
    results = run(engine, name, inputs, parameters)
    several = results if isinstance(results, tuple) else (results,)
    if (shapes := [each.shape for each in several]) != (given := [each.shape for each in targets]):
        raise ArgumentError(f"{name} gives the shapes {shapes}, but out has {given}")
    for target, result in zip(targets, several, strict=True):
        target[...] = result
