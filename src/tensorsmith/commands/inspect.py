"""Describing a checkpoint."""

from __future__ import annotations

from typing import Any, Unpack

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.engines import kernels
from tensorsmith.jobs import opening
from tensorsmith.jobs.keywords import checking_keywords
from tensorsmith.jobs.opening import Reading, Sources
from tensorsmith.streaming.executor import Executor, Progress
from tensorsmith.streaming.reading import chunk_of


def digests(tensors: list[Tensor], executor: Executor) -> list[str]:
    """SHA-256 of each tensor's row-major little-endian bytes."""
    import hashlib

    hashes = [hashlib.sha256() for _ in tensors]

    def feed(number: int, start: int, stop: int) -> None:
        with chunk_of(tensors[number], start, stop) as chunk:
            hashes[number].update(chunk)

    executor.run([(tensor,) for tensor in tensors], feed, in_order=True)
    return [each.hexdigest() for each in hashes]


def _add_statistics(entries: list[dict[str, Any]], tensors: list[Tensor], executor: Executor) -> None:
    from tensorsmith.streaming.statistics import summarize

    decodable = [pair for pair in zip(entries, tensors, strict=True) if kernels.can_decode(pair[1].dtype)]
    for (entry, tensor), summary in zip(decodable, summarize([pair[1] for pair in decodable], executor), strict=True):
        entry.update(summary.as_dict(tensor))


def _entry(name: str, tensor: Tensor) -> dict[str, Any]:
    entry = {
        "name": name,
        "dtype": tensor.dtype.name,
        "shape": list(tensor.shape),
        "strides": list(tensor.strides),
        "size": tensor.size,
        "nbytes": tensor.nbytes,
    }
    if tensor.source.tag:
        entry["stored_as"] = tensor.source.tag
    return entry | {"unreadable": problem} if (problem := tensor.source.problem) else entry


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "format": checkpoint.format,
        "metadata": dict(checkpoint.metadata),
        "ties": checkpoint.ties,
        "foreign_classes": list(checkpoint.origin.foreign_classes),
        "left_out": list(checkpoint.origin.notes),
        "tensors": [_entry(name, tensor) for name, tensor in checkpoint.items()],
    }


@checking_keywords(Reading)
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
    executor = Executor(threads, progress)
    with opening.open(source, **reading) as checkpoint:
        description = describe(checkpoint)
        entries = [entry for entry in description["tensors"] if "unreadable" not in entry]
        tensors = [checkpoint[entry["name"]] for entry in entries]
        if hash or stats:
            opening.refuse_expansion(checkpoint)
        executor.expect(sum(tensor.nbytes for tensor in tensors) * (hash + stats))
        if stats:
            _add_statistics(entries, tensors, executor)
        if hash:
            for entry, digest in zip(entries, digests(tensors, executor), strict=True):
                entry["sha256"] = digest
        return description
