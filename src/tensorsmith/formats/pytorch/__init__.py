"""What `torch.save` writes, and plain pickles. Parsing (unpickle) is apart from meaning (handlers)."""

from __future__ import annotations

import re
from collections.abc import Iterator
from copy import copy
from functools import partial
from typing import NamedTuple

from tensorsmith.base.units import counted, format_size
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats.base import Input, bytes_of, parsing
from tensorsmith.formats.pytorch.appended import PICKLE_START, Objects
from tensorsmith.formats.pytorch.containers import pickle_member
from tensorsmith.formats.pytorch.embedded import Embedder
from tensorsmith.formats.pytorch.flatten import Flattened, flatten
from tensorsmith.formats.pytorch.handlers import is_foreign, rebuilder_for
from tensorsmith.formats.pytorch.records import Global
from tensorsmith.formats.pytorch.storages import TorchStorage
from tensorsmith.formats.pytorch.unpickle import SharedBudget
from tensorsmith.formats.unlisted import Unlisted
from tensorsmith.sources.stored import Stored, stored_under
from tensorsmith.storage.tar import is_tar

_DCP_INDEX = re.compile(rb"\x80.{2,12}torch\.distributed\.checkpoint\.metadata.{1,3}Metadata", re.DOTALL)
_FRAMEWORKS = ("pt", "tf", "flax", "mlx")


def is_dcp_file(source: Input) -> bool:
    """The index or a data file of torch.distributed.checkpoint. Neither means anything without the other."""
    return bool(_DCP_INDEX.match(source.head)) or (source.path.suffix == ".distcp" and not source.is_folder)


def sniff(source: Input) -> bool:
    if is_dcp_file(source):
        return False
    if source.archive is not None:
        return pickle_member(source.archive) is not None
    return bool(PICKLE_START.match(source.head)) or is_tar(source.head)


class _Contents(NamedTuple):
    """What is needed of a file's pickles, which are freed before the Checkpoint takes its own memory."""

    flattened: Flattened
    storages: list[TorchStorage]
    globals: set[Global]
    notes: list[str]


def read(source: Input) -> Checkpoint:
    flattened, storages, named, file_notes = _contents(source)
    notes = (*flattened.notes, *_unaccounted(storages, flattened), *file_notes)
    return source.checkpoint(
        flattened.named_tensors(),
        portable(flattened.metadata),
        "pytorch",
        framework="pt",
        metadata_in_tree=True,
        foreign_classes=tuple(sorted(map(str, filter(is_foreign, named)))),
        nested=partial(_nested, _without_directory(source)),
        notes=notes,
        notes_on_values=flattened.notes_on_values,
    )


def _without_directory(source: Input) -> Input:
    """The same open file. A zip's directory has an entry for each tensor, so it is read again rather than kept."""
    again = copy(source)
    if source.head.startswith(b"PK"):
        vars(again).pop("archive", None)
    return again


def _nested(source: Input) -> object:
    from tensorsmith.formats.pytorch.nested import tree_of

    with parsing(source.path):
        objects, rebuilder = Objects(copy(source), SharedBudget(source.path)), rebuilder_for(str(source.path))
        return tree_of(objects.root(rebuilder), rebuilder, Embedder(rebuilder, source.scope))


def _contents(source: Input) -> _Contents:
    objects, rebuilder = Objects(source, SharedBudget(source.path)), rebuilder_for(str(source.path))
    embedder = Embedder(rebuilder, source.scope)
    flattened = flatten(objects.root(rebuilder), rebuilder, embedder)
    storages = [storage for saved in objects.saved for storage in saved.storages]
    named = embedder.globals.union(*(saved.pickle.globals for saved in objects.saved))
    return _Contents(flattened, storages, named, objects.notes)


def portable(metadata: dict[str, str]) -> dict[str, str]:
    """transformers would refuse a file that carried on a `format` of the user's own."""
    if metadata.get("format", "pt") in _FRAMEWORKS:
        return metadata
    return {"format.original" if key == "format" else key: value for key, value in metadata.items()}


def _unaccounted(storages: list[TorchStorage], flattened: Flattened) -> Iterator[str]:
    """A last guard against losing data unnoticed, wherever in the object graph it was hidden."""
    unlisted = [note for note in flattened.notes if isinstance(note, Unlisted)]
    tensors = flattened.tensors + [tensor for note in unlisted for tensor in note.tensors.values()]
    named = {tensor.source.storage for tensor in tensors if type(tensor.source) is Stored}
    derived = (tensor.source for tensor in tensors if type(tensor.source) is not Stored)
    named.update(stored.storage for source in derived for stored in stored_under(source))
    unnamed = [each for each in storages if each.size and each.data not in named]
    if unnamed and not any(tensor.source.problem for tensor in tensors):
        size = format_size(sum(storage.nbytes for storage in unnamed))
        data = {f"(storage {number})": bytes_of(each.data) for number, each in enumerate(unnamed) if each.data}
        yield Unlisted.of(f"{counted(len(unnamed), 'storage')} ({size}) of tensors that have no name", data)
