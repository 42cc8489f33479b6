"""Finishing a conversion in place on an object store, which has no source left to run again from."""

from __future__ import annotations

from tensorsmith.errors import StorageError
from tensorsmith.jobs.spec import JobSpec
from tensorsmith.storage.hidden import DRAFT_PREFIX
from tensorsmith.storage.places import Place
from tensorsmith.storage.remote.path import RemotePath


def finished_in_place(spec: JobSpec, destination: RemotePath) -> dict[Place, int] | None:
    """The files, with their sizes, if an earlier run of this job was interrupted and has now been finished."""
    models = [source for source in spec.places if not source.name.startswith(DRAFT_PREFIX)]  # a draft is whole
    if not any(str(destination) in (str(source), str(source.parent)) for source in models):
        return None
    from tensorsmith.publishing.remote import finish_interrupted

    journal = finish_interrupted(destination)
    if journal is None:
        return None
    if journal.request != spec.digest():  # going on could apply a step, such as a permutation, a second time
        raise StorageError(
            f"{destination}: an interrupted run with other options had begun to replace this model, and has now been "
            f"finished. The folder holds that run's output. To convert that in turn, run this command again."
        )
    return {destination / name: size for name, size in journal.sizes.items()}
