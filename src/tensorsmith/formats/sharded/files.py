"""What the readers share about a folder of ranks' files and the objects in them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorsmith.errors import UnknownFormatError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.pytorch.containers import load_stream, load_zip
from tensorsmith.formats.pytorch.graph import fields
from tensorsmith.formats.pytorch.handlers import is_foreign
from tensorsmith.formats.pytorch.records import Record
from tensorsmith.formats.pytorch.unpickle import Pickle
from tensorsmith.sources.source import Source
from tensorsmith.sources.stored import stored_under
from tensorsmith.storage.checked import Checked, checked_under
from tensorsmith.storage.places import Place

_MOST_LISTED = 8  # ranks in a message


class Loader:
    """Parses files, and remembers the classes that they name."""

    def __init__(self) -> None:
        self._foreign: set[str] = set()

    def root(self, pickle: Pickle) -> Any:
        self._foreign.update(map(str, filter(is_foreign, pickle.globals)))
        return pickle.root

    def load(self, file: Input) -> Any:
        saved = load_stream(file.storage) if file.archive is None else load_zip(file.archive)
        return self.root(saved.pickle)

    @property
    def foreign_classes(self) -> tuple[str, ...]:
        return tuple(sorted(self._foreign))


def attributes(value: Any) -> dict[Any, Any]:
    """The fields of an object, or the items of a mapping."""
    found = fields(value)
    if found is None and isinstance(value, Record):
        found = fields(value.state or {})
    if found is None:
        raise TypeError("something else where an object or a mapping should be")
    return found


def class_name(record: Record) -> str:
    """Without the module, which differs between releases."""
    named = record.arguments[0] if record.name in ("copyreg._reconstructor", "copyreg.__newobj__") else record.name
    return str(named).rpartition(".")[2]


def zip_member_of(source: Source) -> Checked | None:
    """That which holds a tensor's data. Its checksum tells copies apart without reading them."""
    return next((checked_under(stored.storage) for stored in stored_under(source)), None)


def missing_ranks(files: Mapping[int, str]) -> str:
    """The cause, given the name of each missing rank's file."""
    ranks, names = list(files), some_of(list(files.values()))
    if len(ranks) == 1:
        return f"rank {ranks[0]} is missing (the file {names})"
    listed = ", ".join(map(str, ranks[:_MOST_LISTED]))
    if len(ranks) > _MOST_LISTED:
        listed += f" and {len(ranks) - _MOST_LISTED:,} more"
    return f"ranks {listed} are missing (the files {names})"


def unsupported(folder: Input, cause: str) -> UnknownFormatError:
    """For files that may be sound, so that `verify` doesn't take them for damaged."""
    return UnknownFormatError(f"{folder.path}: {cause}")


def model_folder(folder: Input) -> Place | None:
    """Where the config and the tokenizer are, if they were saved too."""
    places = (folder.child("huggingface"), folder)
    return next((place.path for place in places if "config.json" in place.names), None)
