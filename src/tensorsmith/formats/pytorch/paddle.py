"""What `paddle.save` writes: a plain pickle of NumPy arrays, in which uint16 stands for bfloat16."""

from __future__ import annotations

from typing import Any

from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.formats.pytorch.rebuild import Rebuilder
from tensorsmith.formats.pytorch.records import Record
from tensorsmith.sources.stored import Stored

NAME_TABLE = "StructuredToParameterName@@"
SLICE_TABLE = "UnpackBigParamInfor@@"  # protocols 2 and 3 can't hold 4 GiB, so large parameters are cut up


def _retyped(value: Any) -> Any:
    """Paddle has no uint16 of its own."""
    if isinstance(value, Tensor) and isinstance(value.source, Stored) and value.dtype == "uint16":
        return Tensor(Stored(value.source.storage, DTYPES["bfloat16"]), value.layout)
    return value


def _value(rebuilder: Rebuilder, saved: Any) -> Any:
    """An array, alone or after its name, is a tensor."""
    match saved:
        case (str(), Record() as array) if isinstance(rebuilder.meaning(array), Tensor):
            saved = array
    return _retyped(rebuilder.meaning(saved))


def state_dict(rebuilder: Rebuilder, saved: dict[Any, Any]) -> dict[Any, Any]:
    """A dict that has one of the two tables."""
    rebuilder.steps.spend(len(saved))
    state = {key: _value(rebuilder, value) for key, value in saved.items() if key != SLICE_TABLE}
    for name, cut in saved.get(SLICE_TABLE, {}).items():
        from tensorsmith.sources.mosaic import joined

        slices = [rebuilder.tensor(state.pop(key)) for key in cut["slices"]]
        state[name] = as_tensor(joined(slices)).reshape(rebuilder.integers(cut["OriginShape"]))
    return state


def named_tensor(rebuilder: Rebuilder, record: Record) -> Any:
    """Outside a state dict, a tensor is the call `tuple((name, array))`."""
    tensor = _value(rebuilder, record.arguments[0]) if record.arguments else None
    return tensor if isinstance(tensor, Tensor) and isinstance(record.arguments[0], tuple) else record


def dense_tensor(rebuilder: Rebuilder, record: Record) -> Any:
    """A tensor of a static graph is the call `eval("data", {"data": array})`."""
    match record.arguments:
        case ("data", {"data": Record() as array}) if isinstance(rebuilder.meaning(array), Tensor):
            return _retyped(rebuilder.meaning(array))
    return record
