"""Renaming tensors by regular expressions."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorsmith.errors import ArgumentError
from tensorsmith.models.model import Miss, Model
from tensorsmith.sources.view import tie_key
from tensorsmith.transforms.patterns import noted


def _substituted(names: list[str], pattern: str, replacement: str) -> list[str]:
    try:
        expression = re.compile(pattern)
        return [expression.sub(replacement, name) for name in names]
    except (re.error, IndexError) as error:
        raise ArgumentError(
            f"the rule '{pattern}={replacement}' is not valid: {error}. It takes a regular expression, not a glob."
        ) from None


def _refuse_clashes(model: Model, new_names: dict[str, str]) -> None:
    firsts: dict[str, str] = {}
    for old in model:
        new = new_names[old]
        if not new:
            raise ArgumentError(f"renaming leaves {old!r} without a name")
        first = firsts.setdefault(new, old)
        if first != old and tie_key(model[first]) != tie_key(model[old]):
            raise ArgumentError(f"the new names clash: both {first!r} and {old!r} would become {new!r}")


def renamed(model: Model, *, rename: Sequence[tuple[str, str]]) -> Model:
    """Apply each rule in turn, as `re.sub` does. The ties that the metadata records are renamed too."""
    if not rename:
        return model
    aliases = [key for key, value in model.metadata.items() if "." in key and key not in model and value in model]
    old_names = names = [*model, *aliases]
    misses: dict[tuple[str, str], Miss | None] = {}
    for pattern, replacement in rename:
        before, names = names, _substituted(names, pattern, replacement)
        rule = f"{pattern}={replacement}"
        misses["rename", rule] = noted(f"the rule '{rule}', which renames nothing") if names == before else None
    new_names = dict(zip(old_names, names, strict=True))
    _refuse_clashes(model, new_names)
    metadata = {key: value for key, value in model.metadata.items() if key not in aliases}
    metadata |= {new_names[alias]: new_names[model.metadata[alias]] for alias in aliases}
    tensors = ((new_names[name], tensor) for name, tensor in model.items())
    return model.restructured(tensors, metadata).with_misses(misses)
