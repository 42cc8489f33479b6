"""Dropping, adding and replacing a checkpoint's metadata."""

from __future__ import annotations

from collections.abc import Mapping

from tensorsmith.base.units import counted
from tensorsmith.core.checkpoint import Checkpoint, TypedText
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.transforms.select import matcher


def without_metadata(checkpoint: Checkpoint, globs: list[str]) -> Checkpoint:
    """An idle glob is a note and not an error, so that one list of them can serve many files."""
    if not globs:
        return checkpoint
    is_dropped = matcher(globs)
    kept = {key: value for key, value in checkpoint.metadata.items() if not is_dropped(key)}
    count = len(checkpoint.metadata) - len(kept)
    notes = [f"{counted(count, 'metadata value')} by pattern"] if count else []
    for glob in globs:
        if not any(map(matcher(glob), checkpoint.metadata)):
            notes.append(f"nothing for --drop-metadata {glob!r}, which matches no key")
    return checkpoint.derive(metadata=kept, notes=notes)


def with_metadata(checkpoint: Checkpoint, added: Mapping[str, object], *, is_typed: bool) -> Checkpoint:
    """Add or replace entries, whose keys may end in `:TYPE`. They become text, unless the output `is_typed`."""
    if not added:
        return checkpoint
    from tensorsmith.formats.gguf.entries import Entry, architecture_of

    entries = [Entry.parse(str(key), value, checkpoint.metadata) for key, value in added.items()]
    architecture = architecture_of(entries, checkpoint.metadata)
    metadata = dict(checkpoint.metadata)
    for entry in entries:
        try:
            metadata[entry.key] = entry.as_value(architecture) if is_typed else entry.as_text()
        except ArgumentError as error:
            raise ArgumentError(f"the metadata {entry.key!r} can't be written: {error}") from None
    return checkpoint.derive(metadata=metadata)


def without_long_arrays(checkpoint: Checkpoint) -> Checkpoint:
    """For an output that holds text, where they would be only descriptions of themselves."""
    long = [key for key, value in checkpoint.metadata.items() if isinstance(value, TypedText) and value.is_abridged]
    if not long:
        return checkpoint
    kept = {key: value for key, value in checkpoint.metadata.items() if key not in long}
    return checkpoint.derive(metadata=kept, notes=[f"the long metadata arrays {some_of(long)}"])
