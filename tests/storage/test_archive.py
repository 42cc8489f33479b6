"""Our reading of a zip's directory, against the standard library's."""

import io
import zipfile
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from tensorsmith.storage.archive import Archive
from tensorsmith.storage.base import InMemory


@given(
    st.dictionaries(st.text("abé/.\u4e2d", min_size=1).map("x{}x".format), st.binary(max_size=40), max_size=4),
    st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]),
    st.sampled_from([1, 60, zipfile.ZIP64_LIMIT]),
    st.sampled_from([b"", b"#!/bin/sh\n"]),
    st.sampled_from([b"", b"a comment", bytes(0xFFFF)]),
)
def test_members(members, method, zip64_from, prefix, comment):
    with mock.patch("zipfile.ZIP64_LIMIT", zip64_from), zipfile.ZipFile(stream := io.BytesIO(), "w") as written:
        written.comment = comment
        for name, data in members.items():
            (info := zipfile.ZipInfo(name)).comment, info.extra = b"note", b"\xfe\xca\2\0ab"
            info.compress_type = method
            with written.open(info, "w", force_zip64=zip64_from < 100) as member:
                member.write(data)
    archive = Archive(InMemory("a.zip", prefix + stream.getvalue()))
    assert {name: archive.open(name).read(0, archive.open(name).size) for name in archive.names} == members
    assert archive.start == (len(prefix) if members else 0)


def test_a_name_in_the_old_code_page():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as written:
        written.writestr("caf?", b"")
    data = stream.getvalue().replace(b"caf?", b"caf\x82")
    assert list(Archive(InMemory("a.zip", data)).names) == zipfile.ZipFile(io.BytesIO(data)).namelist() == ["café"]
