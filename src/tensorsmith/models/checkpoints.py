"""Opening the one checkpoint that a file, an index or a folder stands for."""

from __future__ import annotations

from tensorsmith import formats
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.formats import partial
from tensorsmith.formats.base import Input, parsing
from tensorsmith.formats.containers import unwrapped
from tensorsmith.models import entry_point
from tensorsmith.models.config import CONFIG_FILE
from tensorsmith.models.index import is_index, read_index, read_listed


def read(source: Input, variant: str | None = None) -> Checkpoint:
    """One file of several is noted as such."""
    source = unwrapped(source)
    with parsing(source.path):
        return partial.labelled(source, read_part(source, variant))


def read_part(source: Input, variant: str | None = None) -> Checkpoint:
    """As `read`, for a caller that sees to the other files itself."""
    source = unwrapped(source)
    with parsing(source.path):
        if is_index(source):
            return read_index(source)
        if source.is_folder and not formats.identify(source):
            return _read_folder(source, variant)
        return formats.read(source)


def _read_folders_index(folder: Input, index: Input) -> Checkpoint:
    from tensorsmith.models.shard_sets import reconciled

    with parsing(index.path):
        return reconciled(folder, index, *read_listed(index))


def _read_folder(source: Input, variant: str | None) -> Checkpoint:
    name, notes = entry_point.choose(source, variant)
    if "*" in name and name not in source.names:
        from tensorsmith.models.shard_sets import read_unindexed

        checkpoint = read_unindexed(source, name)
        entry_point.require_whole_set(source, name, checkpoint)
        return checkpoint.derive(notes=notes)
    entry = unwrapped(source.child(name))
    if entry.is_folder and entry.path.suffix:
        raise entry.error("this should be a file, but it is a folder")
    checkpoint = _read_folders_index(source, entry) if is_index(entry) else read_part(entry, variant)
    if not entry.is_folder:
        entry_point.require_whole_model(source, entry, checkpoint)
    origin = checkpoint.origin
    has_own_config = entry.is_folder and origin.folder is not None and CONFIG_FILE not in source.names
    folder = origin.folder if has_own_config else source.path
    checkpoint.origin = origin._replace(folder=folder, notes=(*origin.notes, *notes))
    return checkpoint
