"""The members of a tar archive, each as a Storage. The standard library parses the headers."""

from __future__ import annotations

import posixpath
from collections.abc import KeysView
from typing import TYPE_CHECKING, Any, Protocol

from tensorsmith.base import limits
from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage

if TYPE_CHECKING:
    from tarfile import TarInfo

BLOCK_BYTES = 512
_STEPS_OF_A_HEADER = 40
_MOST_LINKS = 8  # in a row


class _File(Protocol):
    def read(self, count: int, /) -> bytes: ...
    def seek(self, offset: int, /) -> object: ...
    def tell(self) -> int: ...


class _Charged:
    """tarfile would read an extended header of any length."""

    def __init__(self, file: _File, steps: limits.Budget) -> None:
        self._file, self._steps = file, steps
        self.seek, self.tell = file.seek, file.tell

    def read(self, count: int) -> bytes:
        self._steps.spend(_STEPS_OF_A_HEADER + abs(count) // 8)
        return self._file.read(max(0, count))


def is_tar(head: bytes) -> bool:
    return head[257:265] in (b"ustar\x0000", b"ustar  \0")  # POSIX's and GNU's


def walk(file: _File, steps: limits.Budget) -> tuple[list[TarInfo], int | None]:
    """The headers, and the offset at which they end. That is None if they were cut short."""
    import tarfile

    charged: Any = _Charged(file, steps)
    try:
        with tarfile.TarFile(fileobj=charged, encoding="utf-8") as archive:
            return archive.getmembers(), archive.offset
    except tarfile.TarError:
        return [], None


def inner_path(name: str) -> str:
    """Without the `/`, `./` or `../` in front that unpacking would drop too, so that no name leads outside."""
    return posixpath.normpath("/" + name.replace("\\", "/").lstrip("/"))[1:]


class Tar:
    def __init__(self, storage: Storage, steps: limits.Budget) -> None:
        self.storage = storage
        headers, end = walk(storage.as_file(), steps)
        # tarfile takes a header that is missing or damaged for the end, which is really marked by zeros.
        if end is None or end + BLOCK_BYTES > storage.size or any(storage.read(end, BLOCK_BYTES)):
            raise FormatError(
                f"{storage.path}: the tar archive is truncated or damaged. If it was downloaded, fetch it again."
            )
        files = (header for header in headers if header.isfile() or header.issym() or header.islnk())
        self._headers = {inner_path(header.name): header for header in files}  # the last of a name counts

    @property
    def names(self) -> KeysView[str]:
        return self._headers.keys()

    def open(self, name: str) -> Storage:
        header = self._target(name)
        if header.issparse():
            raise FormatError(
                f"{self.storage.path}: {name!r} is stored as a sparse file, which isn't read in place. Unpack it first."
            )
        return self.storage.window(header.offset_data, header.size)

    def _target(self, name: str) -> TarInfo:
        """A link is followed inside the archive only. The Hugging Face cache is made of them."""
        header = self._headers[name]
        for _ in range(_MOST_LINKS):
            if header.isfile():
                return header
            folder = posixpath.dirname(inner_path(header.name)) if header.issym() else ""
            target = posixpath.normpath(posixpath.join(folder, header.linkname))
            header = self._headers.get(target if header.issym() else inner_path(target), header)
        raise FormatError(
            f"{self.storage.path}: {name!r} is only a link to {header.linkname!r}, which is no file in the archive. "
            f"Pack it again with `tar --dereference`."
        )
