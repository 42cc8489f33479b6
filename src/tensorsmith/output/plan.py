"""Planning every file of an output, before any tensor is read."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.base import FilePlan, Input
from tensorsmith.jobs.opening import refuse_unreadable
from tensorsmith.models.folder import ConfigChanges, plan_folder
from tensorsmith.output.destination import Destination
from tensorsmith.publishing import publication
from tensorsmith.publishing.base import Publication


class Plan(NamedTuple):
    files: dict[str, FilePlan]
    publication: Publication
    notes: list[str]


def refuse_unwritable(checkpoint: Checkpoint) -> None:
    refuse_unreadable(checkpoint)
    for tag, kind, flag in (("sparse", "sparse", "--densify"), ("quantized", "quantised", "--dequantize")):
        if names := [name for name, tensor in checkpoint.items() if tensor.source.tag == tag]:
            raise ArgumentError(
                f"{checkpoint.where}the output can't hold {kind} tensors as they are: {some_of(names)}. "
                f"Use {flag} to write their plain values, or --exclude."
            )


def plan_output(
    checkpoint: Checkpoint,
    destination: Destination,
    scope: Scope,
    config: ConfigChanges,
    *,
    force: bool,
) -> Plan:
    """Make every check that needs no tensor's values. Files to be copied are opened in `scope`."""
    if destination.max_shard_size is None:
        file = destination.format.plan(checkpoint, big_endian=destination.big_endian)
        folder, files = destination.path.parent, {destination.path.name: file}
        family, notes = None, list(file.notes)
    else:
        folder = destination.path
        files, family, notes = plan_folder(checkpoint, Input(folder, scope), destination.max_shard_size, config)
    sizes = {name: file.size for name, file in files.items()}
    if not isinstance(folder, Path) and "in order" not in destination.format.abilities:
        raise ArgumentError(f"only safetensors is written to an object store, not {destination.format.name}")
    return Plan(files, publication(folder, sizes, force=force, family=family), notes)
