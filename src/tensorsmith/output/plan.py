"""Planning every file of an output, and making every check that needs no tensor's values."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensorsmith.base.scope import Scope
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import FilePlan
from tensorsmith.jobs.destination import Destination
from tensorsmith.models.model import Model
from tensorsmith.publishing import publication
from tensorsmith.publishing.base import Publication


class Plan(NamedTuple):
    files: dict[str, FilePlan]  # by path in the publication's folder
    parts: dict[str, Model]  # what a reader should find, by the file that it would open
    publication: Publication
    notes: Sequence[str]
    copied: Sequence[str] = ()  # the files that come from the source's folder, edited or not
    is_nested: bool = False  # whether its payloads are storages, which have no names in the file


def plan_output(model: Model, destination: Destination, scope: Scope, *, force: bool, keep_nesting: bool) -> Plan:
    """Files to be copied are opened in `scope`."""
    if not isinstance(destination.path, Path) and "in order" not in destination.format.abilities:
        raise ArgumentError(f"only safetensors is written to an object store, not {destination.format.name}")
    if destination.max_shard_size is None:
        name, file = destination.path.name, _plan_file(model, destination, keep_nesting)
        output = publication(destination.path.parent, {name: file.size}, force=force)
        return Plan({name: file}, {name: model}, output, file.notes, is_nested=keep_nesting)
    if destination.is_split:
        return _plan_split(model, destination, destination.max_shard_size, force=force)
    from tensorsmith.output.folder import plan_folder

    folder = plan_folder(model, destination.path, destination.max_shard_size, scope)
    sizes = {name: file.size for name, file in folder.files.items()}
    output = publication(destination.path, sizes, force=force, family=re.compile("|".join(folder.family)))
    return Plan(folder.files, folder.parts, output, folder.notes, folder.copied)


def _plan_file(model: Model, destination: Destination, keep_nesting: bool) -> FilePlan:
    if not keep_nesting or destination.big_endian:  # which the format refuses
        return destination.format.plan(model, big_endian=destination.big_endian)
    from tensorsmith.formats.pytorch import write_nested

    return write_nested.plan(model)


def _plan_split(model: Model, destination: Destination, max_shard_size: int, *, force: bool) -> Plan:
    from tensorsmith.formats.gguf import plan_parts, split

    if destination.big_endian:
        raise ArgumentError("gguf is written little-endian only")
    path, parts = destination.path, plan_parts(model, max_shard_size)
    files = dict(zip(split.names(path.name, len(parts)), parts, strict=True))
    sizes = {name: files[name].size for name in reversed(files)}  # readers start from the first, so it appears last
    output = publication(path.parent, sizes, force=force, family=split.family(path.name))
    return Plan(files, {next(iter(files)): model}, output, parts[0].notes)
