"""Finishing a conversion in place on an object store, which has no source left to run again from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from tensorsmith.errors import StorageError
from tensorsmith.storage.hidden import DRAFT_PREFIX
from tensorsmith.storage.places import Place

_HOW_TO_RUN = ("force", "progress", "threads", "verify")  # options that don't change what is written


def request_of(sources: Sequence[Place], destination: Place, options: Mapping[str, object]) -> str | None:
    """Equal for runs of the same command. None where no run could be left unfinished."""
    if isinstance(destination, Path):
        return None
    from hashlib import sha256

    chosen = sorted((name, value) for name, value in options.items() if name not in _HOW_TO_RUN)
    return sha256(ascii((list(map(str, sources)), chosen)).encode()).hexdigest()


def finished_in_place(sources: Sequence[Place], destination: Place, request: str | None) -> dict[Place, int] | None:
    """The files, with their sizes, if an earlier run of this request was interrupted and has now been finished."""
    if isinstance(destination, Path):
        return None
    models = [source for source in sources if not source.name.startswith(DRAFT_PREFIX)]  # a draft is whole
    if not any(str(destination) in (str(source), str(source.parent)) for source in models):
        return None
    from tensorsmith.publishing.remote import finish_interrupted

    journal = finish_interrupted(destination)
    if journal is None:
        return None
    if journal.request != request:  # going on could apply a step, such as a permutation, a second time
        raise StorageError(
            f"{destination}: an interrupted run with other options had begun to replace this model, and has now been "
            f"finished. The folder holds that run's output. To convert that in turn, run this command again."
        )
    return {destination / name: size for name, size in journal.sizes.items()}
