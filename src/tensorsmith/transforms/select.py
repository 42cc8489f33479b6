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
        raise ArgumentError(f"{model.where}no tensor is under the root {root!r}.{_root_hint(model, name)}")
    metadata = model.metadata
    if model.origin.metadata_in_tree:
        metadata = {key[cut:]: value for key, value in metadata.items() if key.startswith(roots)}
    notes = _outside(root, len(model) - len(tensors), len(model.metadata) - len(metadata))
    return model.restructured(tensors, metadata, notes=notes)


def _root_hint(model: Model, root: str) -> str:
    if model and not any("." in name or "/" in name for name in model):
        return f" The names have no prefix, so leave the root out: {some_of(list(model))}."
    roots = list(dict.fromkeys(name.partition(".")[0] for name in model if "." in name))
    hint = f" The roots are {some_of(roots, 12)}." if roots else ""
    # PyTorch's own tutorial saves the model one level down, as `app.model`.
    deeper = (f"{each}.{root}" for each in roots[:12])
    found = next((each for each in deeper if any(name.startswith(f"{each}.") for name in model)), None)
    return f"{hint} Did you mean {found!r}?" if found else hint


def _outside(root: str, tensors: int, values: int) -> list[str]:
    counts = [counted(count, noun) for count, noun in ((tensors, "tensor"), (values, "metadata value")) if count]
    return [Requested(f"{' and '.join(counts)} outside {root!r}")] if counts else []


def _misses(model: Model, include: Sequence[str], exclude: Sequence[str]) -> dict[tuple[str, str], Miss | None]:
    """For each glob, and for each choice in the braces of those that match."""
    names = list(model)
    misses: dict[tuple[str, str], Miss | None] = {}

    def record(kind: str, glob: str, miss: Miss) -> None:
        misses[kind, glob] = None if any(map(matcher(glob), names)) else miss

    for glob in include:
        record("include", glob, Miss(True, partial(no_match, names, "--include", glob, model.where)))
    for glob in exclude:
        record("exclude", glob, noted(f"nothing for --exclude {glob!r}, which matches no name"))
    for option, globs in (("include", include), ("exclude", exclude)):
        for glob in globs:
            if misses[option, glob] or glob in model:
                continue
            for word, narrowed in choices_in(glob):
                note = f"nothing for {word!r} in --{option} {glob!r}, which matches no name"
                record(f"{option}'s choice", narrowed, noted(note))
    return misses


def filtered(model: Model, *, include: Sequence[str], exclude: Sequence[str]) -> Model:
    if not include and not exclude:
        return model
    is_included, is_excluded = matcher(*(include or ["*"])), matcher(*exclude)
    kept = [name for name in model if is_included(name) and not is_excluded(name)]
    dropped = len(model) - len(kept)
    notes = [Requested(f"{counted(dropped, 'tensor')} by pattern")] if dropped else []
    selected = model.restructured(((name, model[name]) for name in kept), notes=notes)
    return selected.with_misses(_misses(model, include, exclude))
