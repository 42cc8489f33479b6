"""Every error that tensorsmith raises on purpose.

A message gives the file, the tensor, the cause and the way out, as far as they are known.
Each kind is also the builtin exception that Python code would expect in its place.
"""

from collections.abc import Iterable, Sequence
from errno import EEXIST, ENOENT

_CLOSE = 0.7  # of difflib's similarity. Below it, two words share letters by chance


class TensorsmithError(Exception):
    """The base of all errors here."""


class ArgumentError(TensorsmithError, ValueError):
    """A shape, dtype, option or request that can't be honoured."""


class ArgumentTypeError(ArgumentError, TypeError):
    """An argument of the wrong type, or a keyword that the function doesn't have."""


class BoundsError(TensorsmithError, IndexError, ValueError):
    """An index or an axis that is out of range. NumPy's AxisError has the same two bases."""


class MissingTensorError(TensorsmithError, KeyError):
    """A name that the checkpoint doesn't have."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put quotes around the message


class CastOverflowError(TensorsmithError, OverflowError, ValueError):
    """A value that the target dtype can't hold."""


class FormatError(TensorsmithError, ValueError):
    """A file that is damaged, incomplete, past a limit or of an unknown kind."""


class UnknownFormatError(FormatError):
    """A file that is no checkpoint at all."""


class NoModelError(UnknownFormatError):
    """A folder that stands for no one checkpoint, though the files in it may be sound."""


class StorageError(TensorsmithError, OSError):
    """A file that can't be read or written."""


class MissingFileError(StorageError, FileNotFoundError):
    """A path at which there is nothing."""

    errno = ENOENT


class UnreachableError(StorageError):
    """A server that fails even after retries, which says nothing about its files."""


class OutputExistsError(StorageError, FileExistsError):
    """Output that is there already, and may not be replaced."""

    errno = EEXIST


class ClosedError(TensorsmithError, ValueError):
    """A tensor, checkpoint or manager that is used after it was closed."""


class ExchangeError(ArgumentError, BufferError):
    """Memory that can't be shared with another library in the way that was asked for."""


class DeviceError(TensorsmithError, RuntimeError):
    """A GPU, or its driver or compiler, that is missing."""


class MismatchError(TensorsmithError, AssertionError):
    """Tensors that were asserted to be close, and are not."""


class MissingExtraError(TensorsmithError, ImportError):
    """An optional dependency that isn't installed."""


class MemoryLimitError(TensorsmithError, MemoryError):
    """An allocation past a manager's limit, or past what the system will give."""


def some_of(names: Sequence[str], most: int = 3) -> str:
    """Quote the first few names and count the rest."""
    shown = ", ".join(map(repr, names[:most]))
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def near(wanted: str, known: Iterable[str], cutoff: float = _CLOSE) -> list[str]:
    """The names that it may be a slip for, the likeliest first."""
    import difflib

    return difflib.get_close_matches(wanted, list(known), cutoff=cutoff)


def suggestion(wanted: str, known: Iterable[str], cutoff: float = _CLOSE) -> str:
    """A question to append to a message, or "" if nothing known is close."""
    nearest = near(wanted, known, cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
