"""Functions from one checkpoint to another. None of them reads a tensor."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from tensorsmith.core.cast import Overflow, as_overflow
from tensorsmith.core.checkpoint import Checkpoint, tie_key
from tensorsmith.core.tensor import deferred_cast
from tensorsmith.dtype import DTypeLike, as_dtype
from tensorsmith.errors import ArgumentError

# Rules as "REGEX=NEW" or as (regex, new) pairs, or a mapping.
Renames: TypeAlias = str | Iterable[str | tuple[str, str]] | Mapping[str, str]


def as_rules(rules: Renames) -> list[tuple[str, str]]:
    """Text is split at its last equals sign, since a look-ahead has one of its own."""
    parsed = []
    for rule in [rules] if isinstance(rules, str) else rules.items() if isinstance(rules, Mapping) else rules:
        if isinstance(rule, str):
            if "=" not in rule[1:]:
                raise ArgumentError(f"a rule has the form PATTERN=VALUE, and {rule!r} doesn't")
            rule = rule.rpartition("=")[::2]
        parsed.append((rule[0], rule[1]))
    return parsed


def rename(checkpoint: Checkpoint, rules: Renames) -> Checkpoint:
    """Apply each rule in turn, as `re.sub` does."""
    if not (parsed := as_rules(rules)):
        return checkpoint
    names = list(checkpoint)
    for pattern, replacement in parsed:
        try:
            expression = re.compile(pattern)
            names = [expression.sub(replacement, name) for name in names]
        except (re.error, IndexError) as error:
            raise ArgumentError(f"the rule '{pattern}={replacement}' is not valid: {error}") from None
    firsts: dict[str, str] = {}
    for old, new in zip(checkpoint, names, strict=True):
        if not new:
            raise ArgumentError(f"renaming leaves {old!r} without a name")
        if tie_key(checkpoint[first := firsts.setdefault(new, old)]) != tie_key(checkpoint[old]):
            raise ArgumentError(f"the new names clash: both {first!r} and {old!r} would become {new!r}")
    return checkpoint.derive(zip(names, checkpoint.values(), strict=True))


def cast(checkpoint: Checkpoint, dtype: DTypeLike | None, overflow: Overflow) -> Checkpoint:
    """Cast the floating-point tensors."""
    overflow = as_overflow(overflow)
    if dtype is None:
        return checkpoint
    target = as_dtype(dtype)
    if not target.is_floating_point:
        raise ArgumentError(f"the dtype must be a floating-point one, not {target}: this casts, and doesn't quantise")
    return checkpoint.derive(
        (name, deferred_cast(tensor, target, overflow) if tensor.is_floating_point else tensor)
        for name, tensor in checkpoint.items()
    )
