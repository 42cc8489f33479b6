"""Telling TensorFlow's files from others. Many folders and files are asked, so this reads and imports little."""

from __future__ import annotations

import re

from tensorsmith.formats.base import Input
from tensorsmith.storage.base import Storage

MAGIC, FOOTER_BYTES = bytes.fromhex("57fb808b247547db"), 48
STATE_FILE = "checkpoint"
SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")

# Text rather than compiled patterns, since most jobs need none of them.
DATA_SUFFIX = r"\.data-\d{5,}-of-\d{5,}$"
_VARINT = rb"[\x80-\xff]{0,4}[\x01-\x7f]"
_FIRST_RECORD = rb"\0\0" + _VARINT + rb"[\x08\x0a\x12\x1a]"  # an empty key, and a message
_SNAPPY_START = _VARINT + rb"(?s:.{1,4})" + _FIRST_RECORD  # a size, and the tag of literal bytes
_FIRST_NODE = rb"\x0a" + _VARINT + rb"\x0a" + _VARINT + rb"[\w.][\w./>-]*\x12[\x02-\x7f][A-Z_]\w"  # a name, an op


def has_footer(storage: Storage) -> bool:
    return storage.size >= FOOTER_BYTES and storage.read(storage.size - len(MAGIC), len(MAGIC)) == MAGIC


def is_table(file: Input) -> bool:
    """The start is tried first, since the end may be far off in a stream. One that was cut short goes by its name."""
    if re.match(_FIRST_RECORD, file.head):
        return bool(re.search(r"\.index$|\.ckpt", file.path.name)) or has_footer(file.storage)
    return bool(re.match(_SNAPPY_START, file.head)) and has_footer(file.storage)


def is_graph(file: Input) -> bool:
    return bool(re.match(_FIRST_NODE, file.head))


def is_state(file: Input) -> bool:
    return file.path.name == STATE_FILE and file.head.lstrip().startswith(b"model_checkpoint_path")


def is_data(name: str) -> bool:
    """A data file has no header."""
    return ".data-" in name and bool(re.search(DATA_SUFFIX, name))


def is_own_file(file: Input) -> bool:
    name = file.path.name
    if is_data(name) or is_state(file):
        return True
    if name in SAVED_MODELS:
        return file.head.startswith((b"\x08\x01\x12", b"\x12", b"saved_model_schema_version", b"meta_graphs"))
    if name.endswith(".meta") and file.head.startswith((b"\x0a", b"\x12")) and not file.head.isascii():
        return True
    return is_table(file) or is_graph(file)


def is_own_folder(folder: Input) -> bool:
    """Many models are published for several frameworks at once, and then the other weights are preferred."""
    if not any(_shows_checkpoint(folder, name) for name in folder.names if not name.startswith(".")):
        return False
    from tensorsmith.formats.names import model_names

    others = (name for name in model_names(folder) if not name.endswith((".npy", ".npz", ".pkl")))
    return all(not folder.child(name).is_folder and is_own_file(folder.child(name)) for name in others)


def _shows_checkpoint(folder: Input, name: str) -> bool:
    if name == STATE_FILE:
        return is_state(folder.child(name))
    return name in SAVED_MODELS or is_data(name) or (name.endswith(".index") and is_table(folder.child(name)))
