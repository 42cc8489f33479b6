"""Carrying a model's nested object through the steps, which know its tensors only by their flat names."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial

from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models.model import Model, Requested
from tensorsmith.sources.cast import Overflow
from tensorsmith.transforms import cast as casting
from tensorsmith.transforms import select

# The single numbers by which torch's optimizers and schedulers count. In bfloat16, a step would stop at 256.
# A best score decides which checkpoints are kept.
_COUNTER = r"(^|[._/])(step|lrs?|betas|eta|mu|mu_product|best|score|loss)(\.\d+)*$|(^|\.)callbacks\.|(^|[._])best_"
_IN_NUMPY = ("float16", "float32", "float64")


def _with_nested(model: Model, nested: Callable[[], object] | None) -> Model:
    model = model.derive()
    model.origin = model.origin._replace(nested=nested)
    return model


def subtree(model: Model, *, root: str | None, keep_nesting: bool) -> Model:
    """As `select.subtree`. Of a nested object, the root may be any value, with tensors under it or not."""
    if not root:
        return model
    nested, path = model.origin.nested, root.rstrip("./")
    if nested is None:
        part = select.subtree(model, root=root)
        return part if any(path == each.name for each in model.components) else _with_nested(part, None)
    if keep_nesting and not any(name.startswith((f"{path}.", f"{path}/")) for name in model):
        value = model.restructured([(path, model[path])] if path in model else [], {})
        return _with_nested(value, partial(_under, nested, path, model.where, is_required=True))
    return _with_nested(select.subtree(model, root=root), partial(_under, nested, path, model.where, is_required=False))


def _under(nested: Callable[[], object], path: str, where: str, *, is_required: bool) -> object:
    from tensorsmith.core.nesting import placing
    from tensorsmith.core.nesting.tree import DROPPED, Packed, renamed

    def without_path(name: str) -> str | None:
        if name == path:
            return name
        return name[len(path) + 1 :] if name.startswith((f"{path}.", f"{path}/")) else None

    whole = renamed(nested(), without_path)
    part = placing.subtree(whole.tree, path)
    if part is DROPPED and is_required:
        choices = list(placing.Paths(whole.tree).children(whole.tree))
        hint = f" The roots are {some_of(choices, 12)}." if choices else ""
        raise ArgumentError(f"{where}nothing is under the root {path!r}.{hint}")
    return Packed({} if part is DROPPED else part, whole.names)


def with_tree(model: Model, *, keep_nesting: bool, dtype: DType | None) -> Model:
    """Reads the nested object. It has the plain values, and the tensors that are part of one."""
    if not keep_nesting or model.origin.nested is None:
        return model
    from tensorsmith.core.nesting.tree import renamed

    whole = renamed(model.origin.nested())
    packed = set(whole.names)
    result = model.derive((name, tensor) for name, tensor in model.items() if name not in packed)
    notes = tuple(note for note in model.origin.notes if note not in model.origin.notes_on_values)
    result.origin = result.origin._replace(nested=lambda: whole.tree, notes=notes)
    uncast = [name for name, tensor in model.items() if name in packed and tensor.is_floating_point]
    if dtype is not None and uncast:
        return result.with_warning(f"{some_of(uncast)}: inside a bytes value, which stays as it is, and so not cast.")
    return result


def _is_counter(name: str, tensor: Tensor) -> bool:
    is_float64_scalar = not tensor.ndim and tensor.dtype.name == "float64"
    return is_float64_scalar or (tensor.size == 1 and bool(re.search(_COUNTER, name)))


def _array_names(model: Model) -> set[str]:
    """Of the tensors that its nested object has as NumPy's."""
    from tensorsmith.core.nesting.tree import leaves_of

    leaves = leaves_of(model.origin.nested()) if model.origin.nested else ()
    return {name for leaf in leaves if leaf.kind == "array" for name in leaf.names}


def cast(
    model: Model,
    *,
    keep_nesting: bool,
    dtype: DType | None,
    keep_dtype: Sequence[str],
    tensor_type: Sequence[tuple[str, str]],
    overflow: Overflow,
    target: str | None,
    format: str | None,
) -> Model:
    """As `cast.cast`. Training may go on from a nested object, so its counters are spared."""
    result = casting.cast(
        model,
        dtype=dtype,
        keep_dtype=keep_dtype,
        tensor_type=tensor_type,
        overflow=overflow,
        target=target,
        format=format,
    )
    if not keep_nesting or dtype is None:
        return result
    changed = {name: old for name, old in model.items() if old.dtype != result[name].dtype}
    spared = {name: old for name, old in changed.items() if _is_counter(name, old)}
    notes = [Requested(f"the cast of {some_of(list(spared))}, by which training counts")] if spared else []
    if format is not None and dtype.name not in _IN_NUMPY:  # a pickle would have to name ml_dtypes
        arrays = _array_names(model) & changed.keys()
        spared |= {name: changed[name] for name in arrays}
        notes += [Requested(f"the cast of {some_of(sorted(arrays))}, as NumPy has no {dtype}")] if arrays else []
    result = result.derive(((name, spared.get(name, tensor)) for name, tensor in result.items()), notes=notes)
    squares = [name for name in result if "exp_avg_sq" in name and result[name].dtype != model[name].dtype]
    if squares and dtype.name == "float16":
        return result.with_warning(
            f"in float16 the small values of {some_of(squares)} become zero, and Adam divides by them. "
            f"To go on training, use --dtype bf16."
        )
    return result


def placed(model: Model, *, keep_nesting: bool) -> Model:
    """From here on the nested object has exactly the model's tensors. Without one, it is a flat dict."""
    if not keep_nesting:
        return model
    from tensorsmith.core.nesting import placing
    from tensorsmith.core.nesting.tree import Leaf

    if model.origin.nested is None:
        tree = {name: Leaf((name,)) for name in model}
        return _with_nested(model, lambda: tree)
    tree = placing.placed(model.origin.nested(), model)
    return _with_nested(model.derive(metadata={}), lambda: tree)


def simplified(model: Model, *, keep_nesting: bool) -> Model:
    """An output never names a source's classes: that would pass on, under our name, whatever code the source runs."""
    if not keep_nesting or model.origin.nested is None:
        return model
    from tensorsmith.core.nesting.plain import Simplifier

    simplifier = Simplifier()
    tree = simplifier.run(model.origin.nested())
    if simplifier.classes:
        model = model.with_warning(
            f"the objects of {some_of(sorted(simplifier.classes), 6)} are written as plain dicts and values, so that "
            f"loading the output runs no code. A program that needs those classes must build them again."
        )
    return _with_nested(model, lambda: tree)


def with_union_noted(model: Model, sources: int) -> Model:
    """For a job that keeps the nesting."""
    if sources == 1 or not model.metadata.keys() - {"format"}:
        return model
    return model.with_warning(
        "the nesting and the plain values are those of the first source alone. The others give only their tensors."
    )
