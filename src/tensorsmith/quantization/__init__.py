"""Schemes that spread one weight over several tensors: finding, decoding and encoding them."""

from tensorsmith.dtype import DTYPES

# Every scheme has a part of one of these dtypes, so a model without any needs no further look.
MAY_HOLD_CODES = frozenset(
    name
    for name, dtype in DTYPES.items()
    if (dtype.kind in ("int", "uint") and dtype.itemsize <= 4) or (dtype.kind == "float" and dtype.itemsize <= 1)
)
