"""From a manager's root to its step, and from a step to its items."""

from __future__ import annotations

from typing import Any

from tensorsmith.base import limits
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import NoModelError, UnknownFormatError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.flax import trees
from tensorsmith.formats.names import visible_names
from tensorsmith.formats.orbax import folders
from tensorsmith.formats.orbax.pytree import read_tree
from tensorsmith.formats.orbax.zarr import Tally

_VERSION_1_MARK = "orbax.checkpoint"
_BOOKKEEPING = (folders.STEP_METADATA, _VERSION_1_MARK, "commit_success.txt")
_DEEPEST_ITEM = 2  # a random key is an item that has two of its own
_METRICS = "metrics"  # an item that the manager adds
_JSON_FILES = ("metadata", "data.json", _METRICS)  # one of which is all that an item of JSON has


def read(source: Input) -> Checkpoint:
    reader = _Reader(source)
    if not source.is_folder:
        _require_finished(source, source.path.parent.name)
        tree = reader.tree(source)
    elif folders.is_tree(source) or folders.is_step(source):
        tree = reader.step(source)
    else:
        tree = reader.only_step(source)
    limits.check_expansion(reader.tally.nbytes, reader.tally.stored_bytes, source.path)
    return trees.checkpoint(source, tree, "orbax", [*reader.notes, *reader.tally.notes], reader.beside)


def _require_finished(source: Input, name: str) -> None:
    if folders.UNFINISHED in name:
        raise source.error(
            f"this Orbax save is unfinished, as the name {name!r} shows. "
            f"If it is still running, wait for it. Otherwise use an earlier step."
        )


class _Reader:
    def __init__(self, source: Input) -> None:
        self.notes: list[str] = []
        self.beside: dict[str, Any] = {}
        self.tally = Tally(source)
        self._has_tree = False

    def only_step(self, root: Input) -> Any:
        names = folders.without_lookalikes(root, folders.steps_in(root))
        finished = [name for name in names if folders.UNFINISHED not in name]
        if len(finished) > 1:
            raise NoModelError(
                f"{root.path}: the folder holds several steps of an Orbax checkpoint: {some_of(finished[::-1], 8)}. "
                f"Name the one to read. The latest is {root.child(finished[-1]).path}"
            )
        chosen = (finished or names)[-1]
        if unfinished := [name for name in names if name != chosen]:
            self.notes.append(f"the unfinished saves {some_of(unfinished)}")
        return self.step(root.child(chosen))

    def step(self, folder: Input) -> Any:
        """A checkpointer that has no manager saves a tree straight into the step's folder."""
        _require_finished(folder, folder.path.name)
        if folders.STEP_METADATA in folder.names:
            self._read_record(folder)
        if folders.is_tree(folder):
            return self.tree(folder)
        items = self._items(folder, 0)
        if not self._has_tree:
            raise UnknownFormatError(
                f"{folder.path}: this step of an Orbax checkpoint has no tree of arrays, only "
                f"{some_of(visible_names(folder), 8)}. If it was copied or downloaded, that is incomplete."
            )
        self._keep(_METRICS, items.pop(_METRICS, None))
        # The names under which the library saves a tree that was given none.
        unnamed = ("state", "pytree") if _VERSION_1_MARK in folder.names else ("default",)
        return next((items[name] for name in unnamed if list(items) == [name]), items)

    def _read_record(self, step: Input) -> None:
        record = step.child(folders.STEP_METADATA).json()
        self._keep("custom_metadata", record.get("custom_metadata"))
        if record.get("commit_timestamp_nsecs", True) is None:
            self.notes.append(f"anything that is still to be written, as {folders.STEP_METADATA} records no commit")
        handlers = record.get("item_handlers")  # by item, if it has items
        if isinstance(handlers, dict) and (lacking := [name for name in handlers if name not in step.names]):
            self.notes.append(f"the items {some_of(lacking)}, which were saved but are not in the folder")

    def tree(self, source: Input) -> Any:
        self._has_tree = True
        tree, notes, custom = read_tree(source, self.tally)
        self.notes += notes
        self._keep("custom_metadata", custom)
        return tree

    def _keep(self, name: str, value: Any) -> None:
        if value:
            self.beside.setdefault(name, value)

    def _items(self, folder: Input, depth: int) -> Any:
        """A tree, JSON, or more items by name. None if it is none of those."""
        _require_finished(folder, folder.path.name)
        if folders.is_tree(folder):
            return self.tree(folder)
        names = [name for name in visible_names(folder) if name not in _BOOKKEEPING]
        if len(names) == 1 and names[0] in _JSON_FILES and not (file := folder.child(names[0])).is_folder:
            return file.json()
        if depth == _DEEPEST_ITEM:
            return None
        found = {name: self._items(folder.child(name), depth + 1) for name in names}
        items = {name: item for name, item in found.items() if item is not None}
        if items and (others := [name for name in names if name not in items]):
            self.notes.append(f"{some_of(others)} in {folder.path.name}, as no tree or JSON is there")
        return items or None
