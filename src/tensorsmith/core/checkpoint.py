"""A mapping of names to tensors, with metadata and a record of where it came from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from copy import copy
from itertools import compress
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from tensorsmith.base.layout import Shape
from tensorsmith.base.scope import Closeable, Handle, Scope, holdings_of
from tensorsmith.base.text import notebook_table
from tensorsmith.base.units import counted, format_size
from tensorsmith.core.tensor import Tensor
from tensorsmith.errors import MissingTensorError, suggestion
from tensorsmith.sources.source import Broken
from tensorsmith.sources.view import tie_key
from tensorsmith.storage.base import File
from tensorsmith.storage.places import MemberUse, Place


class TypedText(str):
    """Metadata that has a type in its file. As text, a long array is only a description of itself."""

    is_abridged = False

    def load(self) -> Any:
        raise NotImplementedError


class TensorName(str):
    """Stands for one of a checkpoint's tensors in the nested object that its file holds."""

    __slots__ = ()


class Origin(NamedTuple):
    """What a reader learnt about a checkpoint besides its tensors and metadata."""

    format: str = "memory"
    path: Place | None = None
    framework: str | None = None  # as the `format` entry of safetensors metadata spells it
    folder: Place | None = None  # the model folder, whose config and tokenizer go with the tensors
    shards: tuple[Place, ...] = ()  # the files that `path`, an index, names
    metadata_in_tree: bool = False  # whether metadata keys are paths in the same tree as tensor names
    stored_shapes: Mapping[Shape, Shape] = MappingProxyType({})  # by real shape, where a GGUF file's differ
    foreign_classes: tuple[str, ...] = ()
    # Builds that object, if it is more than a flat dict. Few jobs need it, so it isn't kept, but read again.
    nested: Callable[[], object] | None = None
    notes: tuple[str, ...] = ()  # what was passed over, each as it follows "left out"
    notes_on_values: tuple[str, ...] = ()  # those of them that are about values which the nested object has


def _by_name(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if name in named and tie_key(named[name]) != tie_key(tensor):
            clash = Broken(tensor.dtype, "two different tensors have this same name, and one would be lost")
            tensor = Tensor(clash, tensor.layout)
        if tensor.name != name:
            history = tensor.history if tensor.name is None else (*tensor.history, f"renamed from {tensor.name}")
            tensor = Tensor(tensor.source, tensor.layout, name, history)
        named[name] = tensor
    return named


class Checkpoint(Mapping[str, Tensor], Handle):
    """Tensors by name, in the file's order. Closing it closes the files behind them."""

    metadata: dict[str, str]

    def __init__(
        self,
        tensors: Iterable[tuple[str, Tensor]],
        metadata: Mapping[str, str],
        origin: Origin,
        scope: Scope,
    ) -> None:
        self.metadata = dict(metadata)
        self.origin = origin
        self._scope = scope
        self._tensors = _by_name(tensors)

    def derive(
        self,
        tensors: Iterable[tuple[str, Tensor]] | None = None,
        metadata: Mapping[str, str] | None = None,
        *,
        notes: Sequence[str] = (),
        scope: Scope | None = None,
    ) -> Self:
        """A changed checkpoint, on the same open files unless it is given a scope."""
        derived = copy(self)
        derived.metadata = dict(self.metadata if metadata is None else metadata)
        derived.origin = self.origin._replace(notes=(*self.origin.notes, *notes))
        derived._scope = scope or self._scope
        if tensors is not None:
            derived._tensors = _by_name(tensors)
        return derived

    @property
    def format(self) -> str:
        return self.origin.format

    @property
    def nbytes(self) -> int:
        """Of all tensors, counting tied ones under each name."""
        return sum(tensor.nbytes for tensor in self._tensors.values())

    @property
    def ties(self) -> list[list[str]]:
        """Groups of names that stand for one and the same stored tensor."""
        hashes = [hash(tensor.source.identity) for tensor in self._tensors.values()]  # far smaller than the keys
        if len(set(hashes)) == len(hashes):
            return []
        repeated = {each for each, count in Counter(hashes).items() if count > 1}
        groups: dict[Hashable, list[str]] = {}
        for name, tensor in compress(self._tensors.items(), map(repeated.__contains__, hashes)):
            if tensor.size:
                groups.setdefault(tie_key(tensor), []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def metadata_value(self, key: str) -> Any:
        """A metadata entry with the type that it has in a GGUF file, reading a long array now. Otherwise its text.

        For the values of a pickle with their types, use `load(path, exclude="*")`, which reads no tensor.
        """
        if key not in self.metadata:
            raise MissingTensorError(f"{self.where}there is no metadata {key!r}.{suggestion(key, self.metadata)}")
        value = self.metadata[key]
        return value.load() if isinstance(value, TypedText) else value

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self._tensors[name]
        except KeyError:
            hint = suggestion(str(name), self._tensors)
            raise MissingTensorError(f"{self.where}there is no tensor {name!r}.{hint}") from None

    def get(self, name: str, default: Any = None) -> Any:
        return self._tensors.get(name, default)  # the inherited one would search for a near name to suggest

    def items(self) -> ItemsView[str, Tensor]:
        return self._tensors.items()

    def values(self) -> ValuesView[Tensor]:
        return self._tensors.values()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.where}{self.format}, {counted(len(self), 'tensor')}, {format_size(self.nbytes)}>"

    def _repr_html_(self) -> str:
        rows = ((name, each.dtype, list(each.shape), format_size(each.nbytes)) for name, each in self.items())
        return notebook_table(repr(self).strip("<>"), ("name", "dtype", "shape", "size"), rows, len(self))

    @property
    def where(self) -> str:
        """The start of a message about this checkpoint."""
        return f"{self.origin.path}: " if self.origin.path else ""

    def _resources(self) -> Sequence[Closeable]:
        return [self._scope]

    def close(self) -> None:
        self._scope.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def tie_aliases(checkpoint: Checkpoint) -> dict[str, str]:
    """From each later name of a tied tensor to its first."""
    return {alias: first for first, *others in checkpoint.ties for alias in others}


def scope_of(checkpoint: Checkpoint) -> Scope:
    """A file that decides a checkpoint's values is opened here, where resuming and workers check its version."""
    return checkpoint._scope


def files_in(owner: Checkpoint | Scope) -> list[File]:
    """The files that were opened for it."""
    scope = scope_of(owner) if isinstance(owner, Checkpoint) else owner
    return [file for file, _ in holdings_of(scope) if isinstance(file, File)]


def members_in(checkpoint: Checkpoint) -> list[Place]:
    """The members of archives that were opened for it."""
    return [use.path for use, _ in holdings_of(scope_of(checkpoint)) if isinstance(use, MemberUse)]
