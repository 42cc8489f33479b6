"""Choosing a model's tensors by subtree and by pattern."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tensorsmith.base.units import counted
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models.model import Miss, Model, Requested
from tensorsmith.transforms.patterns import choices_in, matcher, no_match, noted


def subtree(model: Model, *, root: str | None) -> Model:
    """Drops the prefix. Under a component's name is that component, with its own config."""
    if not root:
        return model
    name = root.rstrip("./")
    owner = model.owner(f"{name}.") if model.is_pipeline else None
    if owner is not None:
        part = model.part(owner.name)
        part = part.derive(notes=_outside(owner.name, len(model) - len(part), 0))
        return subtree(part, root=f"{name}.".removeprefix(owner.prefix).removesuffix("."))
    roots = (f"{name}.", f"{name}/")  # HDF5 names are paths
    cut = len(name) + 1
    tensors = [(key[cut:], tensor) for key, tensor in model.items() if key.startswith(roots)]
    if not tensors:
        choices = list(dict.fromkeys(key.partition(".")[0] for key in model if "." in key))
        hint = f" The roots are {some_of(choices, 12)}." if choices else ""
        raise ArgumentError(f"{model.where}no tensor is under the root {root!r}.{hint}")
    metadata = model.metadata
    if model.origin.metadata_in_tree:
        metadata = {key[cut:]: value for key, value in metadata.items() if key.startswith(roots)}
    notes = _outside(root, len(model) - len(tensors), len(model.metadata) - len(metadata))
    return model.restructured(tensors, metadata, notes=notes)


def _outside(root: str, tensors: int, values: int) -> list[str]:
    counts = [counted(count, noun) for count, noun in ((tensors, "tensor"), (values, "metadata value")) if count]
    return [Requested(f"{' and '.join(counts)} outside {root!r}")] if counts else []


def filtered(model: Model, *, include: Sequence[str], exclude: Sequence[str]) -> Model:
    if not include and not exclude:
        return model
    names, misses = list(model), dict[tuple[str, str], Miss | None]()
    for glob in include:
        miss = Miss(True, partial(no_match, names, "--include", glob, model.where))
        misses["include", glob] = None if any(map(matcher(glob), names)) else miss
    for glob in exclude:
        miss = noted(f"nothing for --exclude {glob!r}, which matches no name")
        misses["exclude", glob] = None if any(map(matcher(glob), names)) else miss
    for option, globs in (("include", include), ("exclude", exclude)):
        for glob in (glob for glob in globs if not misses[option, glob] and glob not in model):
            for word, narrowed in choices_in(glob):
                miss = noted(f"nothing for {word!r} in --{option} {glob!r}, which matches no name")
                misses[f"{option}'s choice", narrowed] = None if any(map(matcher(narrowed), names)) else miss
    is_included, is_excluded = matcher(*include or "*"), matcher(*exclude)
    kept = [name for name in names if is_included(name) and not is_excluded(name)]
    notes = [Requested(f"{counted(len(names) - len(kept), 'tensor')} by pattern")] if len(kept) < len(names) else []
    return model.restructured(((name, model[name]) for name in kept), notes=notes).with_misses(misses)
