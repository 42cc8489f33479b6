"""What `inspect` finds. The command line starts here, which spares it the imports behind the keyword checks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from tensorsmith.base.layout import Shape
from tensorsmith.base.passes import Progress
from tensorsmith.base.scope import Scope
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.engines import kernels
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.jobs.opening import opened
from tensorsmith.jobs.options import Reading
from tensorsmith.jobs.spec import JobSpec, Sources, each_source
from tensorsmith.streaming.chunking import Singly
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.scanning import scan
from tensorsmith.transforms.checks import refuse_broken, refuse_expansion

if TYPE_CHECKING:
    from tensorsmith.streaming.statistics import Summary

_HASHES_AT_ONCE = 4096  # each has a context of some hundred bytes


def _digests(tensors: Sequence[Tensor], executor: Executor) -> list[bytes]:
    """SHA-256 of each tensor's row-major little-endian bytes."""
    import hashlib

    hashes = [hashlib.sha256() for _ in tensors]
    scan(Singly(tensors), lambda number, _, chunks: hashes[number].update(chunks[0]), None, executor, in_order=True)
    return [each.digest() for each in hashes]


class QuantizedWeight(NamedTuple):
    """What a tensor of codes stands for."""

    scheme: str
    shape: Shape | None  # None if we can't tell
    nbytes: int  # of all its parts

    @classmethod
    def of(cls, name: str, checkpoint: Checkpoint) -> QuantizedWeight | None:
        from tensorsmith.quantization.base import Quantized

        weight = Quantized.around(name, checkpoint)
        if weight is None or weight.scheme.decode is None or weight.names[0] != name:
            return None
        shape = None
        present = [checkpoint[each] for each in weight.names if each in checkpoint]
        if len(present) == len(weight.names):
            with suppress(ArgumentError, FormatError):
                shape = weight.scheme.shape(weight)
        return cls(weight.scheme.label, shape, sum(part.nbytes for part in present))

    @property
    def bits(self) -> float | None:
        """For each element, its share of the scales included."""
        return round(8 * self.nbytes / prod(self.shape), 3) if self.shape and prod(self.shape) else None


class Traits:
    """All that a listing says of a tensor but its name and its values. Tensors that are alike share one."""

    def __init__(self, tensor: Tensor, weight: QuantizedWeight | None) -> None:
        self.example = tensor
        self.weight = weight
        self.count = 0

    def unshared(self) -> Traits:
        """A copy, which is equal to no other."""
        return Traits(self.example, self.weight)

    def as_dict(self) -> dict[str, Any]:
        tensor = self.example
        entry = {
            "dtype": tensor.dtype.name,
            "shape": list(tensor.shape),
            "strides": list(tensor.strides),
            "size": tensor.size,
            "nbytes": tensor.nbytes,
        }
        if tensor.source.tag:
            entry["stored_as"] = tensor.source.tag
        if self.weight:
            scheme, shape, bits = self.weight.scheme, self.weight.shape, self.weight.bits
            entry["stored_as"] = "scaled"
            entry["quantization"] = {"scheme": scheme, "shape": shape and list(shape), "bits_per_weight": bits}
        if problem := tensor.source.problem:
            entry["unreadable"] = problem
        return entry


class Listing:
    """What `inspect` finds, in a form that stays small for the largest checkpoints. Entries are made on demand."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.traits: list[Traits] = []  # of each tensor
        self.summaries: dict[str, Summary] = {}
        self.outliers: dict[str, str] = {}  # to what stands out
        self._digests: dict[str | None, bytes] = {}
        distinct: dict[Hashable, Traits] = {}
        weights: dict[int, QuantizedWeight | None] = {id(None): None}  # by their mark, which like weights share
        for name, tensor in checkpoint.items():
            source, (shape, strides, _) = tensor.source, tensor.layout
            mark = id(source.part)
            if mark not in weights:
                weights[mark] = QuantizedWeight.of(name, checkpoint)
            key = source.dtype.name, shape, strides, source.tag, source.problem, weights[mark]
            traits = distinct.get(key) or distinct.setdefault(key, Traits(tensor, weights[mark]))
            traits.count += 1
            self.traits.append(traits)
        self.distinct = list(distinct.values())

    @classmethod
    def of(
        cls,
        source: Sources,
        *,
        hash: bool,
        stats: bool,
        threads: int | None,
        progress: Progress | None,
        **reading: Unpack[Reading],
    ) -> Listing:
        executor = Executor(threads, progress)
        with Scope() as scope:
            checkpoint = opened(JobSpec.of(each_source(source), reading), scope)
            refuse_broken(checkpoint)
            listing = cls(checkpoint)
            if hash or stats:
                listing._read(executor, hash=hash, stats=stats)
            return listing

    def _read(self, executor: Executor, *, hash: bool, stats: bool) -> None:
        tensors = [tensor for tensor in self.checkpoint.values() if not tensor.source.problem]
        refuse_expansion(self.checkpoint, tensors)
        executor.expect(sum(tensor.nbytes for tensor in tensors) * (hash + stats))
        if stats:
            self._summarize([tensor for tensor in tensors if kernels.can_decode(tensor.dtype)], executor)
        if hash:
            for start in range(0, len(tensors), _HASHES_AT_ONCE):
                some = tensors[start : start + _HASHES_AT_ONCE]
                self._digests.update(zip((each.name for each in some), _digests(some, executor), strict=True))

    def _summarize(self, tensors: list[Tensor], executor: Executor) -> None:
        from tensorsmith.commands.outliers import outliers
        from tensorsmith.streaming.statistics import summarize

        names = [str(each.name) for each in tensors]
        self.summaries = dict(zip(names, summarize(tensors, executor), strict=True))
        weights = (name for name in names if self.checkpoint[name].dtype.kind in ("float", "complex", "quantized"))
        self.outliers = outliers({name: self.summaries[name] for name in weights})

    @property
    def has_hashes(self) -> bool:
        return bool(self._digests)

    def sort(self, key: Callable[[str], Any]) -> None:
        """By a key of each name."""
        pairs = sorted(zip(self.checkpoint, self.traits, strict=True), key=lambda pair: key(pair[0]))
        self.checkpoint = self.checkpoint.derive((name, self.checkpoint[name]) for name, _ in pairs)
        self.traits = [traits for _, traits in pairs]

    def outline(self) -> dict[str, Any]:
        """All but the tensors."""
        checkpoint = self.checkpoint
        return {
            "format": checkpoint.format,
            "metadata": dict(checkpoint.metadata),
            "ties": checkpoint.ties,
            "foreign_classes": list(checkpoint.origin.foreign_classes),
            "left_out": list(checkpoint.origin.notes),
        }

    def entries(self) -> Iterator[dict[str, Any]]:
        described = {traits: traits.as_dict() for traits in self.distinct}
        for name, traits in zip(self.checkpoint, self.traits, strict=True):
            entry = {"name": name, **described[traits]}
            entry["shape"], entry["strides"] = entry["shape"].copy(), entry["strides"].copy()
            if name in self.summaries:
                entry.update(self.summaries[name].as_dict(traits.example))
            if name in self.outliers:
                entry["outlier"] = self.outliers[name]
            if name in self._digests:
                entry["sha256"] = self._digests[name].hex()
            yield entry
