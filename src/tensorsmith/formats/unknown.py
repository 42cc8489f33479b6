"""Says what a file is when it is no checkpoint that we read: a download that went wrong, or another program's."""

import re

from tensorsmith.errors import UnknownFormatError, some_of
from tensorsmith.formats.base import Input
from tensorsmith.formats.names import PACKAGE_FOLDER, PT2_MARKER

_UNPACK = "Unpack it first"
_FROM_THE_SOURCE = "Use the checkpoint that it was made from"
# By a pattern of its first bytes: what a file is, and the way to its weights.
_FOREIGN_FILES = {
    rb"7z\xbc\xaf\x27\x1c": ("a 7z archive", _UNPACK),
    rb"Rar!": ("a RAR archive", _UNPACK),
    rb"\x1f\x9d": ("compressed with Unix's compress", _UNPACK),
    rb"....TFL3": ("a TensorFlow Lite model", _FROM_THE_SOURCE),
    rb"....ET\d\d": ("an ExecuTorch program", _FROM_THE_SOURCE),
    rb"....PTMF": ("a PyTorch Mobile model, as a flatbuffer", _FROM_THE_SOURCE),
    rb"....ORTM": ("an ONNX Runtime model, in its own format", "Use the .onnx file that it was made from"),
    rb"[fp]trt": ("a TensorRT engine", _FROM_THE_SOURCE),
    rb"lmgg|fmgg|tjgg": ("a GGML file, from before GGUF", _FROM_THE_SOURCE),
}
# By a member under the top folder.
_FOREIGN_ZIPS = {
    PT2_MARKER: (
        "a PT2 archive, from torch.export or AOTInductor",
        "If you trust an exported program, save its weights with "
        "torch.save(torch.export.load(FILE).state_dict, 'weights.pt')",
    ),
    f"{PACKAGE_FOLDER}/extern_modules": (
        "a torch.package archive",
        "If you trust it, load the model with torch.package.PackageImporter(FILE).load_pickle(PACKAGE, RESOURCE), "
        "and save its state_dict() with torch.save",
    ),
}


def _foreign(kind: str, advice: str) -> str:
    return f"this is {kind}, which tensorsmith doesn't read. {advice}."


def refuse_foreign_zip(source: Input) -> None:
    """They have members that would pass for checkpoints, such as sample inputs."""
    names = source.archive.names if source.archive else ()
    top = next(iter(names), "").partition("/")[0]
    for member, description in _FOREIGN_ZIPS.items():
        if f"{top}/{member}" in names:
            raise UnknownFormatError(f"{source.path}: {_foreign(*description)}")


def refuse_foreign_folder(folder: Input) -> None:
    """As `refuse_foreign_zip`, for one that has been unzipped."""
    for member, (kind, advice) in _FOREIGN_ZIPS.items():
        if member.partition("/")[0] in folder.names and folder.child(member).exists:
            cause = _foreign(f"the content of {kind}", f"{advice}, where FILE is the archive that it was unzipped from")
            raise UnknownFormatError(f"{folder.path}: {cause}")


def _foreign_file(source: Input) -> str | None:
    for magic, (kind, advice) in _FOREIGN_FILES.items():
        if re.match(magic, source.head, re.DOTALL):
            return _foreign(kind, advice)
    return None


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


def is_foreign(source: Input) -> bool:
    """Whether a file that we can't read may well be sound."""
    return source.archive is not None or _foreign_file(source) is not None


def diagnose(source: Input) -> str:
    head, text = source.head, _text(source)
    if cause := failed_download(source) or _foreign_file(source):
        return cause
    if not head.strip(b"\0"):
        return "the file starts with nothing but zeros. Its download or its saving is probably incomplete."
    if source.archive is not None:
        members = some_of(list(source.archive.names))
        return f"this zip archive holds {members}, and is not itself a checkpoint. Unpack it first."
    if "\ufffd" not in text[:-4] and "\0" not in text:
        return f"this is text, not a checkpoint. It starts with {text[:80]!r}."
    if len(head) < 16:
        return f"the file is too short to be a checkpoint: it has {len(head)} bytes, so it is probably truncated."
    return f"this is not a checkpoint in any format that tensorsmith reads. It starts with {head[:16].hex(' ')}."
