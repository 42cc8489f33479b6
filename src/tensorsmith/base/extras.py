"""Optional dependencies, imported when they are first needed."""

from importlib import import_module
from typing import Any

from tensorsmith.errors import MissingExtraError


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise MissingExtraError(
            f"{purpose} needs {package}. Run `pip install {package}`, or install tensorsmith with its [{extra}] extra."
        ) from error
