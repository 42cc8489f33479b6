"""A tokenizer as GGUF metadata, and the way back."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from tensorsmith.base.scope import Scope
from tensorsmith.errors import ArgumentError
from tensorsmith.formats.base import Input
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.config import Section
from tensorsmith.storage.places import Place


class Exported(NamedTuple):
    entries: dict[str, Value]
    warnings: list[str]


class Imported(NamedTuple):
    files: dict[str, Callable[[], bytes]]  # by name. Each is made only when it is written
    warnings: list[str]


def to_gguf(folders: Sequence[Place], scope: Scope, config: Section, rows: int) -> Exported:
    """The tokenizer is that of the first folder, and the model's own is the last. `rows` are the embedding's."""
    folder = Input(folders[0], scope)
    if "tokenizer.json" not in folder.names:
        raise ArgumentError(f"llama.cpp needs the model's tokenizer, and {folder.path} has no tokenizer.json.")
    content, settings = folder.child("tokenizer.json").json(), folder.child("tokenizer_config.json").json()
    added = {each["content"]: each["id"] for each in content["added_tokens"]}
    ids, is_bert = content["model"]["vocab"] | added, content["model"]["type"] == "WordPiece"
    tokens, types = [f"[PAD{id}]" for id in range(rows)], [5] * rows
    for token, id in ids.items():
        tokens[id], types[id] = token, 3 if token in added else 1
        if is_bert and token not in added:
            tokens[id] = token[2:] if token.startswith("##") else f"▁{token}"
    entries = {
        "model": Value.of("string", "bert" if is_bert else "gpt2"),
        "pre": Value.of("string", "default" if is_bert else "gpt-2"),
        "tokens": Value.of("string", tokens),
        "token_type": Value.of("int32", types),
        "add_bos_token": Value.of("bool", is_bert),
    }
    if not is_bert:
        entries["merges"] = Value.of("string", [" ".join(pair) for pair in content["model"]["merges"]])
    roles = {"bos": "bos", "cls": "bos", "eos": "eos", "sep": "seperator", "unk": "unknown", "pad": "padding"}
    for role, name in roles.items():
        if token := settings.get(f"{role}_token"):
            entries[f"{name}_token_id"] = Value.of("uint32", ids[token])
    named = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
    return Exported({"general.name": Value.of("string", "model"), **named}, [])


def from_gguf(metadata: Mapping[str, str]) -> Imported:
    def tokenizer() -> bytes:
        def loaded(key: str) -> Any:
            return cast(Value, metadata[f"tokenizer.ggml.{key}"]).load()

        vocab = {token: id for id, token in enumerate(loaded("tokens"))}
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        model = {"type": "BPE", "vocab": vocab, "merges": loaded("merges")}
        return json.dumps({"added_tokens": [], "pre_tokenizer": level, "decoder": level, "model": model}).encode()

    if metadata.get("tokenizer.ggml.pre") != "gpt-2":
        return Imported({}, ["the tokenizer can't be restored."])
    return Imported({"tokenizer.json": tokenizer}, [])
