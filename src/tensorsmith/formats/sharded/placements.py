"""Where one rank's piece of a DTensor belongs, by its mesh and placements."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import accumulate, product
from math import prod
from typing import Any, NamedTuple, TypeAlias

from tensorsmith.base.layout import Shape, as_axis, unravel
from tensorsmith.core.tensor import Tensor
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.sharded.files import attributes, class_name
from tensorsmith.sources.mosaic import Piece
from tensorsmith.sources.source import Absent, Broken

_Runs: TypeAlias = list[range]  # the indices along one axis that a rank holds, in its order
_STEPS_OF_A_SPLIT, _STEPS_OF_A_BOX = 5, 10


def _split(runs: _Runs, ways: int, index: int) -> _Runs:
    """One part of `torch.chunk`, whose last parts may be short or empty."""
    step = -(-sum(map(len, runs)) // ways)
    start, stop, kept = index * step, (index + 1) * step, []
    for run in runs:
        if part := run[max(start, 0) : max(stop, 0)]:
            kept.append(part)
        start, stop = start - len(run), stop - len(run)
    return kept


def _length(sizes: Any) -> int:
    return sizes if isinstance(sizes, int) else prod(map(_length, sizes))


def _position(mesh: dict[str, Any], rank: int, rebuilder: Rebuilder) -> tuple[Shape, Shape | None]:
    """The mesh's shape, and this rank's coordinates if it is on the mesh. Releases of torch differ on both."""
    if "_layout" not in mesh:
        ranks = rebuilder.tensor(mesh["mesh"])
        shape = ranks.shape
        if "_coordinate_on_dim" not in mesh:
            rebuilder.steps.spend(ranks.size // 8)
            members = ranks.reshape(-1).tolist()
            return shape, unravel(members.index(rank), shape) if rank in members else None
    elif "axes" in (layout := attributes(mesh["_layout"])):
        shape = tuple(_length(attributes(axis)["shape"]) for axis in layout["axes"])
    else:
        shape = tuple(map(_length, layout["shape"]))
    coordinates = mesh["_coordinate_on_dim"]
    return shape, None if coordinates is None else rebuilder.integers(coordinates)


def _refusal(spec: dict[str, Any]) -> str | None:
    for kind in map(class_name, spec["placements"]):
        if "Partial" in kind:
            return "its placement is Partial: the ranks hold values that are not yet reduced. Redistribute it first"
        if kind not in ("Replicate", "Shard", "_StridedShard"):
            return f"its placement {kind} is unknown. Save it with torch.distributed.checkpoint"
    return None


def _follows_placements(spec: dict[str, Any], mesh_shape: Shape) -> bool:
    """Whether the shard order is the mesh's, or restates the strides, as torch 2.10 does for FSDP2 over TP."""
    for entry in spec.get("shard_order") or ():
        order = list(entry.arguments[1])  # the mesh's axes that split one axis of the tensor, first to last
        if order == sorted(order):
            continue
        if spec.get("use_strided_shard_as_shard_order") is False:
            return False
        for place, axis in enumerate(order):
            implied = prod(mesh_shape[earlier] for earlier in order[:place] if earlier > axis)
            if attributes(spec["placements"][axis]).get("split_factor", 1) != implied:
                return False
    return True


class Placed(NamedTuple):
    coordinates: Shape | None  # of the rank on the tensor's mesh. Without a mesh, the piece's corner
    pieces: list[Piece]  # the rank's tensor, as boxes of the whole


def placed(whole: Tensor, state: Any, rank: int, rebuilder: Rebuilder) -> Placed | Absent:
    """Or why it can't be placed."""
    state = attributes(state)
    spec = attributes(state["_spec"])
    if problem := _refusal(spec):
        return Absent(whole.dtype, problem)
    lengths, coordinates = _position(attributes(spec["mesh"]), rank, rebuilder)
    if not _follows_placements(spec, lengths):
        problem = "its shard order follows neither the mesh nor its placements"
        return Absent(whole.dtype, f"{problem}. Save it with torch.distributed.checkpoint")
    if coordinates is None:
        return Placed(None, [])
    held = _held_runs(whole.shape, zip(spec["placements"], lengths, coordinates, strict=True), rebuilder)
    local = rebuilder.tensor(state["_local_tensor"])
    expected = tuple(sum(map(len, runs)) for runs in held)
    if local.size == prod(expected) == 0:  # FSDP2 may flatten a piece that is empty
        return Placed(None, [])
    if local.shape != expected:
        problem = f"rank {rank} has a piece of shape {local.shape}, but its placements give {expected}"
        return Broken(whole.dtype, problem)
    rebuilder.steps.spend(_STEPS_OF_A_BOX * prod(map(len, held)))
    return Placed(coordinates, list(_boxes(local, held)))


def _held_runs(shape: Shape, mesh_axes: Iterable[tuple[Any, int, int]], rebuilder: Rebuilder) -> list[_Runs]:
    """For each axis of the tensor. An axis of the mesh is a placement, a length, and the rank's index on it."""
    held = [[range(length)] for length in shape]
    for placement, ways, index in mesh_axes:
        if class_name(placement) == "Replicate":
            continue
        options = attributes(placement)
        axis, factor = as_axis(options["dim"], len(shape)), options.get("split_factor", 1)
        rebuilder.steps.spend(_STEPS_OF_A_SPLIT * max(factor, 0) * max(len(held[axis]), 1))
        parts = (_split(held[axis], factor, part) for part in range(factor))
        held[axis] = [run for part in parts for run in _split(part, ways, index)]
    return held


def _boxes(local: Tensor, held: list[_Runs]) -> Iterator[Piece]:
    """A rank's tensor has its runs end to end along each axis."""
    runs_with_starts = [zip(runs, accumulate(map(len, runs), initial=0), strict=False) for runs in held]
    for box in product(*runs_with_starts):
        view = local.layout.box([start for _, start in box], [len(run) for run, _ in box])
        yield Piece(tuple(run.start for run, _ in box), Tensor(local.source, view))
