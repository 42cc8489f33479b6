"""Says what a file is when it is no checkpoint. Most such files are downloads that went wrong."""

from tensorsmith.errors import some_of
from tensorsmith.formats.base import Input

_COMPRESSORS = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"7z\xbc\xaf\x27\x1c": "7z",
    b"Rar!": "RAR",
}


def _text(source: Input) -> str:
    return source.head.decode("utf-8-sig", "replace").strip()


def failed_download(source: Input) -> str | None:
    """What stands in the place of the file, whichever format that was to have."""
    head, text = source.head, _text(source)
    if not head:
        return "the file is empty. If it was downloaded, the download is incomplete."
    if text.startswith(("version https://git-lfs", "version https://hawser")):
        return "this is a Git LFS pointer, not the file that it stands for. Run `git lfs pull` to fetch that."
    if text.startswith("<") and any(tag in text.lower() for tag in ("html", "<head", "<body", "<title")):
        return "this is an HTML web page, not a checkpoint. The link probably led to a preview, login or error page."
    return None


def is_container(source: Input) -> bool:
    return source.archive is not None or source.head.startswith(tuple(_COMPRESSORS))


def diagnose(source: Input) -> str:
    head, text = source.head, _text(source)
    if cause := failed_download(source):
        return cause
    if not head.strip(b"\0"):
        return "the file starts with nothing but zeros. Its download or its saving is probably incomplete."
    if source.archive is not None:
        members = some_of(list(source.archive.names))
        return f"this zip archive holds {members}, and is not itself a checkpoint. Unpack it first."
    for magic, compressor in _COMPRESSORS.items():
        if head.startswith(magic):
            return f"the file is compressed with {compressor}. Unpack it first."
    if "\ufffd" not in text[:-4] and "\0" not in text:
        return f"this is text, not a checkpoint. It starts with {text[:80]!r}."
    if len(head) < 16:
        return f"the file is too short to be a checkpoint: it has {len(head)} bytes, so it is probably truncated."
    return f"this is not a checkpoint in any format that tensorsmith reads. It starts with {head[:16].hex(' ')}."
