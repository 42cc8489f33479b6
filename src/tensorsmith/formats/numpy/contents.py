"""All that a NumPy file holds, and its names. Arrays of objects are named as the objects of any pickle are."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import opaque
from tensorsmith.errors import FormatError, some_of
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.numpy.arrays import Entry, unreadable
from tensorsmith.formats.pytorch import portable
from tensorsmith.formats.pytorch.embedded import Embedder
from tensorsmith.formats.pytorch.flatten import Flattened, flatten
from tensorsmith.formats.pytorch.handlers import is_foreign, rebuilder_for
from tensorsmith.formats.pytorch.records import Annotated, Global
from tensorsmith.formats.pytorch.unpickle import Pickle, SharedBudget
from tensorsmith.sources.source import Absent, Broken


@dataclass
class Contents:
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    nameless: str | None = None  # an .npy file's first entry, whose name is ours and so is no prefix

    @property
    def pickles(self) -> dict[str, Pickle]:
        return {name: value for name, value in self.entries if isinstance(value, Pickle)}

    @property
    def globals(self) -> set[Global]:
        return {name for pickle in self.pickles.values() for name in pickle.globals}

    def root(self) -> Any:
        """One graph that has all the entries."""
        values: dict[str, Any] = {}
        for name, value in self.entries:
            if name in values:
                value = Tensor(Broken(opaque("unknown"), "two arrays have this same name"), Layout((), ()))
            values[name] = value.root if isinstance(value, Pickle) else value
        if self.nameless is None or (len(values) > 1 and self.nameless not in self.pickles):
            return values
        first = values.pop(self.nameless)
        return Annotated(first, values) if values else first


_Reader: TypeAlias = Callable[[Input, limits.Budget], Contents]


def read_checkpoint(source: Input, format: str, contents_of: _Reader) -> Checkpoint:
    contents = contents_of(source, SharedBudget(source.path))
    if not contents.pickles:
        return _without_pickles(source, format, contents, None)
    rebuilder = rebuilder_for(str(source.path))
    embedder = Embedder(rebuilder, source.scope)
    try:
        with parsing(source.path):
            flattened = flatten(contents.root(), rebuilder, embedder)
    except FormatError as error:
        return _without_pickles(source, format, contents, unreadable(error, str(source.path)))
    return source.checkpoint(
        _listed(flattened, contents),
        portable(flattened.metadata),
        format,
        metadata_in_tree=True,
        foreign_classes=tuple(sorted(map(str, filter(is_foreign, contents.globals | embedder.globals)))),
        nested=partial(_nested, source, contents_of),
        notes=(*flattened.notes, *contents.notes),
        notes_on_values=flattened.notes_on_values,
    )


def _nested(source: Input, contents_of: _Reader) -> object:
    from tensorsmith.formats.pytorch.nested import tree_of

    with parsing(source.path):
        root, rebuilder = contents_of(source, SharedBudget(source.path)).root(), rebuilder_for(str(source.path))
        return tree_of(root, rebuilder, Embedder(rebuilder, source.scope))


def _without_pickles(source: Input, format: str, contents: Contents, stand_in: Any) -> Checkpoint:
    tensors = ((name, stand_in if isinstance(value, Pickle) else value) for name, value in contents.entries)
    return source.checkpoint(tensors, {}, format, notes=tuple(contents.notes))


def _listed(flattened: Flattened, contents: Contents) -> Iterator[tuple[str, Tensor]]:
    """What can't be read inside an array of objects is listed under that array's name, which `--exclude` then takes.

    That is the name which `np.load` knows.
    """
    arrays = {name for name, _ in contents.entries}
    prefixes = contents.pickles.keys() - {contents.nameless}
    problems: dict[str, dict[str, Tensor]] = {}
    for name, tensor in flattened.named_tensors():
        if tensor.source.problem and name not in arrays and (owner := _longest_prefix(name, prefixes)):
            problems.setdefault(owner, {})[name] = tensor
        else:
            yield name, tensor
    for owner, tensors in problems.items():
        (name, first), *others = tensors.items()
        problem = f"of its parts, {name!r} can't: {first.source.problem}"
        if others:
            problem += f". Nor can {some_of([other for other, _ in others])}"
        kind = Broken if any(isinstance(each.source, Broken) for each in tensors.values()) else Absent
        yield owner, Tensor(kind(opaque("object"), problem), Layout((), ()))


def _longest_prefix(name: str, prefixes: Collection[str]) -> str:
    while name and name not in prefixes:
        name = name.rpartition(".")[0]
    return name
