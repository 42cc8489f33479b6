"""Open any model checkpoint without PyTorch and without running its code.

Names are imported on first use, so that importing this package costs nearly nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from tensorsmith.arrays.creation import asarray as asarray
    from tensorsmith.arrays.creation import concatenate as concatenate
    from tensorsmith.arrays.creation import stack as stack
    from tensorsmith.arrays.manager import Manager as Manager
    from tensorsmith.arrays.sparse import SparseTensor as SparseTensor
    from tensorsmith.commands.convert import convert as convert
    from tensorsmith.commands.convert import save as save
    from tensorsmith.commands.diff.command import diff as diff
    from tensorsmith.commands.encoding import decode as decode
    from tensorsmith.commands.encoding import encode as encode
    from tensorsmith.commands.generate import generate as generate
    from tensorsmith.commands.inspect import inspect as inspect
    from tensorsmith.commands.load import load as load
    from tensorsmith.commands.merge import merge as merge
    from tensorsmith.commands.open import open as open
    from tensorsmith.commands.show import show as show
    from tensorsmith.commands.track.command import track as track
    from tensorsmith.commands.verify import verify as verify
    from tensorsmith.core.assertions import assert_close as assert_close
    from tensorsmith.core.checkpoint import Checkpoint as Checkpoint
    from tensorsmith.core.tensor import Tensor as Tensor
    from tensorsmith.dtype import DType as DType
    from tensorsmith.errors import TensorsmithError as TensorsmithError

__version__ = "0.1.0"

_HOMES = {
    "Checkpoint": "core.checkpoint",
    "DType": "dtype",
    "Manager": "arrays.manager",
    "SparseTensor": "arrays.sparse",
    "Tensor": "core.tensor",
    "TensorsmithError": "errors",
    "asarray": "arrays.creation",
    "assert_close": "core.assertions",
    "concatenate": "arrays.creation",
    "convert": "commands.convert",
    "decode": "commands.encoding",
    "diff": "commands.diff.command",
    "encode": "commands.encoding",
    "generate": "commands.generate",
    "inspect": "commands.inspect",
    "load": "commands.load",
    "merge": "commands.merge",
    "open": "commands.open",
    "save": "commands.convert",
    "show": "commands.show",
    "stack": "arrays.creation",
    "track": "commands.track.command",
    "verify": "commands.verify",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not _TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tensorsmith' has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"tensorsmith.{_HOMES[name]}"), name)
        return value
