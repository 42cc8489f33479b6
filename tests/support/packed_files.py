"""Files inside containers, made by the libraries that users make them with."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import zipfile
import zlib

import lz4.frame

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSORS = {
    "gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "zlib": lambda data: zlib.compress(data, 1),
    "zstd": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
    "xz": lambda data: lzma.compress(data, preset=0),
    "lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE, preset=0),
    "bzip2": lambda data: bz2.compress(data, 1),
    "lz4": lambda data: lz4.frame.compress(data, content_checksum=True),
}


def files_under(folder, prefix=""):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def tar_of(members, format=tarfile.PAX_FORMAT):
    """A member is its bytes, or the text of a symbolic link."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            if isinstance(content, str):
                header.type, header.linkname = tarfile.SYMTYPE, content
            else:
                header.size = len(content)
            archive.addfile(header, io.BytesIO(content) if header.size else None)
    return file.getvalue()


def zip_of(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method, 1)
    return file.getvalue()


ARCHIVERS = {
    "tar": tar_of,
    "gnu-tar": lambda members: tar_of(members, tarfile.GNU_FORMAT),
    "tar.gz": lambda members: COMPRESSORS["gzip"](tar_of(members)),
    "tar.zst": lambda members: COMPRESSORS["zstd"](tar_of(members)),
    "zip": zip_of,
    "stored-zip": lambda members: zip_of(members, zipfile.ZIP_STORED),
}
