"""Open any model checkpoint without PyTorch and without running its code.

Names are imported on first use, so that importing this package costs nearly nothing.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from tensorsmith.core.assertions import assert_close as assert_close
    from tensorsmith.core.boxed import concatenate as concatenate
    from tensorsmith.core.checkpoint import Checkpoint as Checkpoint
    from tensorsmith.core.intake import asarray as asarray
    from tensorsmith.core.sparse import SparseTensor as SparseTensor
    from tensorsmith.core.tensor import Tensor as Tensor
    from tensorsmith.dtype import DType as DType
    from tensorsmith.errors import TensorsmithError as TensorsmithError
    from tensorsmith.jobs.convert import convert as convert
    from tensorsmith.jobs.convert import save as save
    from tensorsmith.jobs.diff import diff as diff
    from tensorsmith.jobs.encoding import decode as decode
    from tensorsmith.jobs.encoding import encode as encode
    from tensorsmith.jobs.generate import generate as generate
    from tensorsmith.jobs.inspect import inspect as inspect
    from tensorsmith.jobs.opening import open as open
    from tensorsmith.jobs.show import show as show
    from tensorsmith.jobs.verify import verify as verify
    from tensorsmith.manager import Manager as Manager

__version__ = "0.1.0"

_HOMES = {
    "Checkpoint": "core.checkpoint",
    "DType": "dtype",
    "Manager": "manager",
    "SparseTensor": "core.sparse",
    "Tensor": "core.tensor",
    "TensorsmithError": "errors",
    "asarray": "core.intake",
    "assert_close": "core.assertions",
    "concatenate": "core.boxed",
    "convert": "jobs.convert",
    "decode": "jobs.encoding",
    "diff": "jobs.diff",
    "encode": "jobs.encoding",
    "generate": "jobs.generate",
    "inspect": "jobs.inspect",
    "open": "jobs.opening",
    "save": "jobs.convert",
    "show": "jobs.show",
    "verify": "jobs.verify",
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
