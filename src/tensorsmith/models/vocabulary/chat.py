"""Chat templates: the default one, and any that have a name."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tensorsmith.errors import ArgumentError
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.tokenizer import PROCESSOR_TEMPLATE, TEMPLATE, TEMPLATES_FOLDER
from tensorsmith.models.vocabulary.saved import SETTINGS_FILE, Saved, expect, read_object, read_text, reading

_KEY = "tokenizer.chat_template"
_DEFAULT = "default"


def templates_in(saved: Saved) -> dict[str, str]:
    """By name. As in transformers, files of their own replace those in the settings."""
    files = {_DEFAULT: saved.files[TEMPLATE]} if TEMPLATE in saved.files else {}
    if folder := saved.files.get(TEMPLATES_FOLDER):
        files |= {name.removesuffix(".jinja"): folder.child(name) for name in folder.names if name.endswith(".jinja")}
    if files:
        return {name: read_text(file) for name, file in files.items()}
    for name in (SETTINGS_FILE, PROCESSOR_TEMPLATE):
        content = saved.settings if name == SETTINGS_FILE else read_object(saved.files.get(name))
        if content.get("chat_template") is not None:
            with reading(saved.files[name]):
                return _by_name(content["chat_template"])
    return {}


def _by_name(stated: object) -> dict[str, str]:
    if isinstance(stated, list):
        stated = {entry["name"]: entry["template"] for entry in stated}
    named = stated if isinstance(stated, dict) else {_DEFAULT: stated}
    return {expect(name, str, "a template's name"): expect(text, str, "chat_template") for name, text in named.items()}


def entries(templates: Mapping[str, str]) -> dict[str, Value]:
    named = {_plain(name): text for name, text in templates.items() if name != _DEFAULT}
    if len(named) + (_DEFAULT in templates) < len(templates):
        raise ArgumentError(f"the names of the chat templates, {list(templates)}, differ only in signs. Rename them.")
    found = {f"{_KEY}.{name}": Value.of("string", text) for name, text in named.items()}
    if named:
        found[f"{_KEY}s"] = Value.of("string", list(named))
    if _DEFAULT in templates:
        found[_KEY] = Value.of("string", templates[_DEFAULT])
    return found


def _plain(name: str) -> str:
    """Fit for a key, and for a file's name."""
    return re.sub(r"[^A-Za-z0-9]", "_", name)[:100] or "_"


def files(metadata: Mapping[str, str]) -> dict[str, str]:
    """Each template, by its path."""
    found = {TEMPLATE: metadata[_KEY]} if _KEY in metadata else {}
    names = {key: key.removeprefix(f"{_KEY}.") for key in metadata if key.startswith(f"{_KEY}.")}
    return found | {f"{TEMPLATES_FOLDER}/{_plain(name)}.jinja": metadata[key] for key, name in names.items()}
