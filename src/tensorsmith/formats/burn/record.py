"""Burn's records: a tree of modules as MessagePack or JSON. Bincode is only recognised."""

from __future__ import annotations

import re
from typing import Any

from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.errors import UnknownFormatError
from tensorsmith.formats.base import Input, read_json
from tensorsmith.formats.burn import messagepack, tree
from tensorsmith.formats.unlisted import stray_bytes

# A safetensors index starts with "metadata" too, so the key "float" must be in it.
_JSON = re.compile(rb'\s*\{\s*("StateNamed"\s*:|"metadata"\s*:\s*\{[^{}]*"float"\s*:)')
# Its "float" is the name of a Rust type, which no Flax tree with the same keys would have.
_MESSAGEPACK = re.compile(rb"[\x82\x83]\xa8metadata.\xa5float(\xd9.|[\xa0-\xbf])[\w:]*(f16|32|64)", re.DOTALL)
_BINCODE = re.compile(rb"(\x03f32|\x03f64|\x13half::binary16::f16|\x12half::bfloat::bf16)(\x03[fiu]\d\d|\x02[iu]8)")
_BINCODE_LONG_LENGTH = 0xFB


def sniff(source: Input) -> bool:
    return any(pattern.match(source.head) for pattern in (_JSON, _MESSAGEPACK, _BINCODE))


def read(source: Input) -> Checkpoint:
    root, trailing = _parse(source)
    if "StateNamed" in root:
        root = {"metadata": {}, "item": tree.from_state(root)}
    if "item" not in root:
        raise source.error("this Burn record is damaged: it has no 'item'. If it was downloaded, fetch it again.")
    walk = tree.Walk(str(source.path), root["metadata"])
    walk.visit(root.pop("item"))
    walk.visit(root)
    notes = (*walk.notes, *trailing)
    return source.checkpoint(walk.tensors, walk.metadata, "burn", metadata_in_tree=True, notes=notes)


def _parse(source: Input) -> tuple[Any, list[str]]:
    """The tree, and a note on what follows it."""
    head, storage = source.head, source.storage
    if _BINCODE.match(head):
        raise UnknownFormatError(
            f"{source.path}: this is a Burn record in bincode{_bincode_details(head)}, which has no names or "
            f"structure, so only its own model can read it. Load it in Burn, and save it as .bpk or .mpk."
        )
    if _MESSAGEPACK.match(head):
        root, rest = messagepack.parse(storage)
        return root, stray_bytes(storage, storage.size - rest, "after the record")
    return read_json(storage), []


def _bincode_details(head: bytes) -> str:
    fields: list[str] = []
    while len(fields) < 5 and head and head[0] < min(_BINCODE_LONG_LENGTH, len(head)):
        fields.append(head[1 : 1 + head[0]].decode(errors="replace"))
        head = head[1 + head[0] :]
    return f" (version {fields[3]!r}, {fields[4]!r})" if len(fields) == 5 else ""
