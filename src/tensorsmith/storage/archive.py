"""The members of a zip archive, each as a Storage."""

from __future__ import annotations

import struct
import zipfile
from collections.abc import KeysView

from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage, Window
from tensorsmith.storage.checked import Checked
from tensorsmith.storage.decoded import Decoded

SIGNATURE = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, name length, extra length
_ENCRYPTED = 1


class _MemberBytes(Window):
    """Finds its start on first use, so that listing an archive reads only its directory."""

    __slots__ = ("_header_offset",)

    def __init__(self, archive: Storage, member: zipfile.ZipInfo) -> None:
        archive.require(member.header_offset, _LOCAL_HEADER.size + member.compress_size)
        super().__init__(archive, -1, member.compress_size)
        self._header_offset = member.header_offset

    @property
    def start(self) -> int:
        if self._start < 0:
            header = self._parent.read(self._header_offset, _LOCAL_HEADER.size)
            signature, name_length, extra_length = _LOCAL_HEADER.unpack(header)
            if signature != SIGNATURE:
                raise FormatError(f"{self.path}: the zip is damaged: no member starts at byte {self._header_offset:,}")
            start = self._header_offset + len(header) + name_length + extra_length
            self._parent.require(start, self.size)
            self._start = start
        return self._start


class Archive:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        try:
            with zipfile.ZipFile(storage.as_file()) as archive:
                members = archive.infolist()
        except (zipfile.BadZipFile, NotImplementedError, UnicodeError) as error:
            raise FormatError(
                f"{storage.path}: the zip is truncated or damaged: its directory, at the end of the file, "
                f"is missing or unreadable. If it was downloaded, fetch it again."
            ) from error
        self._members = {member.filename.replace("\\", "/"): member for member in members}
        # Appending to a zip can repeat a name. The last one counts, as in NumPy.
        self.shadowed = [
            each.filename for each in members if self._members[each.filename.replace("\\", "/")] is not each
        ]

    @property
    def names(self) -> KeysView[str]:
        return self._members.keys()

    @property
    def start(self) -> int:
        """The offset of the first member. A zip is found from its end, so anything may come before."""
        return min((member.header_offset for member in self._members.values()), default=0)

    def open(self, name: str) -> Storage:
        member = self._members.get(name)
        if member is None:
            raise FormatError(f"{self.storage.path}: the zip member {name!r} is missing")
        if member.flag_bits & _ENCRYPTED:
            raise FormatError(f"{self.storage.path}: the zip member {name!r} is encrypted")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError(
                f"{self.storage.path}: the zip member {name!r} is compressed with method {member.compress_type}. "
                f"Only deflate is read, so unpack the archive and zip it again."
            )
        content: Storage = _MemberBytes(self.storage, member)
        if member.compress_type == zipfile.ZIP_DEFLATED:
            content = Decoded(content, member.file_size)
        return Checked(content, name, member.CRC) if member.CRC else content  # torch writes 0 with checksums off
