"""Opening a checkpoint: tell its format, read its index, select, and check what is selected."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from tensorsmith import core, formats
from tensorsmith.core.checkpoint import Checkpoint, Origin
from tensorsmith.core.scope import Scope, closing_on_error
from tensorsmith.core.source import Broken
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import ArgumentError, FormatError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.jobs.select import Patterns, select

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    return Path(os.path.expanduser(path))


def as_checkpoint(tensors: Mapping[str, object]) -> Checkpoint:
    if isinstance(tensors, Checkpoint):
        return tensors
    if not isinstance(tensors, Mapping):
        raise ArgumentError(f"expected a mapping of names to tensors, not {type(tensors).__name__}")
    for name in tensors:
        if not isinstance(name, str):
            raise ArgumentError(f"a tensor's name must be text, not {name!r}")
    return Checkpoint(((name, _as_tensor(name, value)) for name, value in tensors.items()), {}, Origin(), Scope())


def _as_tensor(name: str, value: object) -> Tensor:
    try:
        return core.intake.asarray(value)
    except ArgumentError as error:
        raise ArgumentError(f"{name!r} is not a tensor: {error}") from error


def read_unchecked(path: PathLike, scope: Scope) -> Checkpoint:
    """All that the file lists, broken entries included."""
    return formats.read(Input(as_path(path), scope))


def open(path: PathLike, *, root: str | None = None, include: Patterns = (), exclude: Patterns = ()) -> Checkpoint:
    """Open a file, a model folder or an index, reading only its metadata.

    `root` keeps one subtree and drops its prefix. The globs `include` and `exclude` then filter by name.
    """
    with closing_on_error(Scope()) as scope:
        checkpoint = select(read_unchecked(path, scope), root, include, exclude)
        refuse_unreadable(checkpoint, only_broken=True)
        return checkpoint


def refuse_unreadable(checkpoint: Checkpoint, *, only_broken: bool = False) -> None:
    problems = {
        name: problem
        for name, tensor in checkpoint.items()
        if (problem := tensor.source.problem) and (isinstance(tensor.source, Broken) or not only_broken)
    }
    if not problems:
        return
    name, *others = problems
    message = f"{checkpoint.where}{name!r} can't be read: {problems[name]}."
    if others:
        message += f" Nor can {some_of(others)}."
    raise FormatError(f"{message} To go on without {'them' if others else 'it'}, use --exclude.")
