"""Choosing a checkpoint's tensors by subtree and by pattern."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable
from typing import TypeAlias

from tensorsmith.base.units import counted
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import ArgumentError, some_of, suggestion

Patterns: TypeAlias = str | Iterable[str]


def as_list(patterns: Patterns) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)


def matcher(patterns: Patterns) -> Callable[[str], bool]:
    """Globs in which `*` crosses dots. A name always matches itself, even one with brackets in it."""
    globs = as_list(patterns)
    expression = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
    return lambda name: name in globs or bool(expression.match(name))


def require_matches(names: Collection[str], option: str, patterns: Patterns, where: str = "") -> None:
    for pattern in as_list(patterns):
        if not any(map(matcher(pattern), names)):
            wider = f"*{pattern.strip('*')}*"
            hint = f" Did you mean {wider!r}?" if any(map(matcher(wider), names)) else suggestion(pattern, names)
            listing = f" The names are {some_of(list(names))}." if names else ""
            raise ArgumentError(f"{where}{option} {pattern!r} matches no tensor.{hint or listing}")


def idle_excludes(names: Collection[str], patterns: list[str]) -> list[str]:
    """Notes and not errors, so that one list of patterns can serve many files."""
    return [
        f"nothing for --exclude {each!r}, which matches no name"
        for each in patterns
        if not any(map(matcher(each), names))
    ]


def subtree(checkpoint: Checkpoint, root: str | None) -> Checkpoint:
    if not root:
        return checkpoint
    roots = tuple(f"{root.rstrip('./')}{separator}" for separator in "./")  # HDF5 names are paths
    cut = len(roots[0])
    tensors = [(name[cut:], tensor) for name, tensor in checkpoint.items() if name.startswith(roots)]
    if not tensors:
        choices = list(dict.fromkeys(name.partition(".")[0] for name in checkpoint if "." in name))
        hint = f" The roots are {some_of(choices, 12)}." if choices else ""
        raise ArgumentError(f"{checkpoint.where}no tensor is under the root {root!r}.{hint}")
    metadata = checkpoint.metadata
    if checkpoint.origin.metadata_in_tree:
        metadata = {key[cut:]: value for key, value in metadata.items() if key.startswith(roots)}
    outside = [
        *_count_of(len(checkpoint) - len(tensors), "tensor"),
        *_count_of(len(checkpoint.metadata) - len(metadata), "metadata value"),
    ]
    return checkpoint.derive(tensors, metadata, notes=[f"{' and '.join(outside)} outside {root!r}"] if outside else [])


def _count_of(count: int, noun: str) -> list[str]:
    return [counted(count, noun)] if count else []


def filtered(checkpoint: Checkpoint, include: list[str], exclude: list[str]) -> Checkpoint:
    if not include and not exclude:
        return checkpoint
    is_included, is_excluded = matcher(include or "*"), matcher(exclude)
    tensors = [(name, tensor) for name, tensor in checkpoint.items() if is_included(name) and not is_excluded(name)]
    notes = [f"{count} by pattern" for count in _count_of(len(checkpoint) - len(tensors), "tensor")]
    return checkpoint.derive(tensors, notes=notes)


def select(checkpoint: Checkpoint, root: str | None, include: Patterns, exclude: Patterns) -> Checkpoint:
    checkpoint, include = subtree(checkpoint, root), as_list(include)
    require_matches(checkpoint, "--include", include, checkpoint.where)
    return filtered(checkpoint, include, as_list(exclude))
