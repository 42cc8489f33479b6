"""Dropping, adding and replacing a model's metadata."""

from __future__ import annotations

from collections.abc import Sequence

from tensorsmith import formats
from tensorsmith.base.units import counted
from tensorsmith.core.checkpoint import TypedText, tie_aliases
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models.model import Model
from tensorsmith.transforms.patterns import matcher


def _is_typed(format: str) -> bool:
    return "typed metadata" in formats.writer_named(format).abilities


def without_metadata(model: Model, *, drop_metadata: Sequence[str]) -> Model:
    """An idle glob is a note and not an error, so that one list of them can serve many files."""
    if not drop_metadata:
        return model
    is_dropped = matcher(*drop_metadata)
    kept = {key: value for key, value in model.metadata.items() if not is_dropped(key)}
    count = len(model.metadata) - len(kept)
    notes = [f"{counted(count, 'metadata value')} by pattern"] if count else []
    for glob in drop_metadata:
        if not any(map(matcher(glob), model.metadata)):
            notes.append(f"nothing for --drop-metadata {glob!r}, which matches no key")
    return model.derive(metadata=kept, notes=notes)


def deduped(model: Model, *, dedupe: bool, format: str) -> Model:
    """Keep the first name of each tie. Metadata maps each other name to it, as safetensors' `save_model` does."""
    abilities = formats.writer_named(format).abilities
    if not dedupe or "ties" in abilities:
        return model
    # Each component's file must be whole by itself.
    aliases = {alias: first for alias, first in tie_aliases(model).items() if model.owner(alias) is model.owner(first)}
    if not aliases:
        return model
    if "metadata" not in abilities:
        raise ArgumentError(f"--dedupe records the other names as metadata, which {format} can't hold")
    tensors = ((name, tensor) for name, tensor in model.items() if name not in aliases)
    notes = [f"the tied {some_of(list(aliases))}, recorded in the metadata"]
    return model.derive(tensors, model.metadata | aliases, notes=notes)


def with_metadata(model: Model, *, metadata: Sequence[tuple[str, object]], format: str) -> Model:
    """Add or replace entries, whose keys may end in `:TYPE`. They become text, unless the format has types."""
    if not metadata:
        return model
    from tensorsmith.formats.gguf.entries import Entry, architecture_of

    entries = [Entry.parse(key, value, model.metadata) for key, value in metadata]
    architecture = architecture_of(entries, model.metadata)
    updated = dict(model.metadata)
    for entry in entries:
        try:
            updated[entry.key] = entry.as_value(architecture) if _is_typed(format) else entry.as_text()
        except ArgumentError as error:
            raise ArgumentError(f"the metadata {entry.key!r} can't be written: {error}") from None
    return model.derive(metadata=updated)


def fitted_metadata(model: Model, *, drop_metadata: Sequence[str], format: str) -> Model:
    """What must follow from the other steps. As text, a long array would be only a description of itself."""
    if _is_typed(format):
        from tensorsmith.transforms.llama_cpp import with_file_type

        return with_file_type(model, drop_metadata)
    long = [key for key, value in model.metadata.items() if isinstance(value, TypedText) and value.is_abridged]
    if not long:
        return model
    kept = {key: value for key, value in model.metadata.items() if key not in long}
    return model.derive(metadata=kept, notes=[f"the long metadata arrays {some_of(long)}"])
