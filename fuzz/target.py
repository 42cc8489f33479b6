"""What is done with each input. Success and a TensorsmithError are the only allowed outcomes."""

from contextlib import suppress

import tensorsmith as ts

_MOST_ELEMENTS = 1 << 16


def exercise(data):
    """Whether the input opened."""
    try:
        checkpoint = ts.decode(data)
    except ts.TensorsmithError:
        return False
    for name, tensor in list(checkpoint.items())[:20]:
        with suppress(ts.TensorsmithError):
            _ = tensor.location
            if tensor.size <= _MOST_ELEMENTS:
                ts.encode({name: tensor}, "safetensors")
                tensor.astype("float64").tobytes()
        with suppress(ts.TensorsmithError):
            if tensor.size <= _MOST_ELEMENTS:
                tensor.tobytes()
    for key in list(checkpoint.metadata)[:20]:
        with suppress(ts.TensorsmithError):
            checkpoint.metadata_value(key)
    return True
