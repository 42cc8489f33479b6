"""Where one rank's piece of a DTensor belongs, by its mesh and placements."""

from __future__ import annotations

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
    """The mesh's shape, and this rank's coordinates if it is on the mesh."""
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
    if any(list(axes := entry.arguments[1]) != sorted(axes) for entry in spec.get("shard_order") or ()):
        return "its shard order is not that of the mesh. Save it with torch.distributed.checkpoint"
    return None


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
    if coordinates is None:
        return Placed(None, [])
    held = [[range(length)] for length in whole.shape]
    for placement, ways, index in zip(spec["placements"], lengths, coordinates, strict=True):
        if class_name(placement) != "Replicate":
            options = attributes(placement)
            axis, parts = as_axis(options["dim"], whole.ndim), options.get("split_factor", 1)
            rebuilder.steps.spend(5 * max(parts, 0) * len(held[axis]))
            held[axis] = [run for part in range(parts) for run in _split(_split(held[axis], parts, part), ways, index)]

    local, expected = rebuilder.tensor(state["_local_tensor"]), tuple(sum(map(len, runs)) for runs in held)
    if local.size == prod(expected) == 0:  # FSDP2 may flatten a piece that is empty
        return Placed(None, [])
    if local.shape != expected:
        return Broken(
            whole.dtype, f"rank {rank} has a piece of shape {local.shape}, but its placements give {expected}"
        )
    rebuilder.steps.spend(10 * prod(map(len, held)))
    pieces = []
    for box in product(*(zip(runs, accumulate(map(len, runs), initial=0), strict=False) for runs in held)):
        view = local.layout.box([start for _, start in box], [len(run) for run, _ in box])
        pieces.append(Piece(tuple(run.start for run, _ in box), Tensor(local.source, view)))
    return Placed(coordinates, pieces)
