"""What `joblib.dump` adds to a pickle. It puts a NumpyArrayWrapper in the place of each array.

The wrapper's attributes are a shape, an order and a dtype. The data follows the instruction that sets them, outside
any frame. Since joblib 1.2, a byte that counts the padding and that padding come first. If the items hold objects,
the data is a pickle of the whole array instead, with a memo of its own and no padding.

Before joblib 0.10, a wrapper named another file that had the data.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from tensorsmith.base.layout import as_shape
from tensorsmith.errors import UnknownFormatError
from tensorsmith.formats.pytorch import numpy_dtypes
from tensorsmith.formats.pytorch.cursor import Cursor
from tensorsmith.formats.pytorch.records import Blob, Global, Record

WRAPPER = "joblib.numpy_pickle.NumpyArrayWrapper"  # scikit-learn once had a copy, under `sklearn.externals`
SAVE_AGAIN = "If you trust it, save it again with joblib.dump(joblib.load(OLD), NEW)"
_FROM_BUFFER = Global("numpy._core.numeric._frombuffer")


def is_wrapper(record: Record) -> bool:
    name = record.name
    if name == "copyreg._reconstructor":  # as protocols 0 and 1 make an object
        name = record.arguments[0]
    return isinstance(name, Global) and name.endswith(WRAPPER)


def inline_array(wrapper: Record, cursor: Cursor, inner_pickle: Callable[[], Any]) -> Any:
    """Moves the cursor past the wrapper's data, and gives the array as NumPy itself would have pickled it."""
    dtype, shape = wrapper.state["dtype"], as_shape(wrapper.state["shape"])
    if numpy_dtypes.holds_objects(dtype):
        return inner_pickle()
    if not numpy_dtypes.is_dtype(dtype):
        raise UnknownFormatError(
            f"{cursor.storage.path}: joblib saved an array of the dtype {dtype.name!r:.200}, whose size only its own "
            f"library knows, so what follows can't be found. Load the file, and save it with pickle.dump."
        )
    if wrapper.state.get("numpy_array_alignment_bytes") is not None:
        cursor.take(cursor.integer(1))
    data = cursor.pass_over(numpy_dtypes.item_bytes(dtype) * prod(shape))
    return Record(_FROM_BUFFER, (Blob(data, "bytes"), dtype, shape, wrapper.state["order"]))
