"""Describing a checkpoint."""

from __future__ import annotations

from typing import Any, Unpack

from tensorsmith.base.passes import Progress
from tensorsmith.commands.listing import Listing
from tensorsmith.jobs.keywords import taking
from tensorsmith.jobs.options import Reading
from tensorsmith.jobs.spec import Sources


@taking(Reading)
def inspect(
    source: Sources,
    *,
    hash: bool = False,
    stats: bool = False,
    threads: int | None = None,
    progress: Progress | None = None,
    **reading: Unpack[Reading],
) -> dict[str, Any]:
    """What `tensorsmith inspect --json` prints. Only `hash` and `stats` read the tensors."""
    listing = Listing.of(source, hash=hash, stats=stats, threads=threads, progress=progress, **reading)
    return listing.outline() | {"tensors": list(listing.entries())}
