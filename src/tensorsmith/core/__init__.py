"""Scope, Source, Tensor, Checkpoint and the executor that streams tensors in chunks.

Tensor's longer methods live in modules that build on Tensor. It reaches them as attributes of this
package, which imports each on first use: that breaks the cycle, and keeps them out of start-up.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["assertions", "assignment", "deferred", "export", "intake", "reading", "values"]

if TYPE_CHECKING:
    from tensorsmith.core import assertions, assignment, deferred, export, intake, reading, values
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(name)
        return import_module(f"{__name__}.{name}")
