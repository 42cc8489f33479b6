"""Placing a DTensor's piece takes bounded work, whatever numbers its file gives."""

import pytest

from tensorsmith.base.limits import LimitError
from tensorsmith.dtype import DTYPES
from tensorsmith.formats.pytorch.handlers import rebuilder_for
from tensorsmith.formats.pytorch.records import Global, Record
from tensorsmith.formats.sharded.cover import refused
from tensorsmith.formats.sharded.placements import placed


def placement(kind, **state):
    record = Record(Global(f"torch.distributed.tensor.placement_types.{kind}"), ())
    record.state = state
    return record


def test_a_huge_split_factor_is_refused_on_a_rank_that_holds_nothing():
    whole = refused(DTYPES["float32"], (1,), "")
    spec = {
        "mesh": {"_layout": {"shape": (2, 2)}, "_coordinate_on_dim": (1, 0)},
        "placements": (placement("Shard", dim=0), placement("_StridedShard", dim=0, split_factor=10**15)),
    }
    with pytest.raises(LimitError, match="steps"):
        placed(whole, {"_spec": spec}, 2, rebuilder_for("test"))
