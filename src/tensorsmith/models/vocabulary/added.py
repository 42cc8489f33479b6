"""Added tokens, gathered from up to four files as transformers does it, and restored from their types."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from tensorsmith.errors import some_of
from tensorsmith.models.config import Section
from tensorsmith.models.vocabulary import stripping
from tensorsmith.models.vocabulary.saved import SETTINGS_FILE, Saved, expect, read_object, reading
from tensorsmith.models.vocabulary.stored import Stored
from tensorsmith.models.vocabulary.tokens import (
    BYTE,
    CONTROL,
    FLAGS,
    UNKNOWN,
    USER_DEFINED,
    AddedToken,
    Vocabulary,
    padding_name,
)

_DECODER = "added_tokens_decoder"  # where it is, transformers reads neither of the two files below
_MAP_FILE, _ADDED_FILE = "special_tokens_map.json", "added_tokens.json"
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_MAIN_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_DEFAULTS = {
    "Bert": {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"},
    "GPT2": dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>"),
    "Qwen2": dict.fromkeys(("eos", "unk", "pad"), "<|endoftext|>"),
    "Llama": {"bos": "<s>", "eos": "</s>", "unk": "<unk>"},
    "Gemma": {"bos": "<bos>", "eos": "<eos>", "unk": "<unk>", "pad": "<pad>", "mask": "<mask>"},
}


def gather(saved: Saved, vocabulary: Vocabulary) -> dict[str, int]:
    """Puts them in the vocabulary. Gives the id for each role that the files name a token for, such as `bos`."""
    named = _named(saved, vocabulary)
    stated = {token.content: (id, token) for id, token in _listed(saved, named)}
    moved = []
    may_replace = saved.source.path.suffix == ".model"
    for stated_id, token in sorted(stated.values()):
        id = _add(token, vocabulary, place=stated_id if may_replace else None)
        if id != stated_id:
            moved.append(token.content)
    if moved:
        vocabulary.warnings.append(
            f"the ids that the tokenizer's files state for {some_of(moved)} don't fit its vocabulary. "
            f"They have those that transformers gives them instead."
        )
    for role, token in named.items():
        known = vocabulary.added.get(vocabulary.ids.get(token.content, -1), token)
        _add(known._replace(special=True) if role in _MAIN_ROLES else known, vocabulary)
    return {role: vocabulary.ids[token.content] for role, token in named.items()}


def _add(token: AddedToken, vocabulary: Vocabulary, place: int | None = None) -> int:
    """A new token gets the next id, unless it may take the `place` of another."""
    ids = vocabulary.ids
    if token.content not in ids:
        ids[token.content] = vocabulary.next_id if place is None else place
    id = ids[token.content]
    vocabulary.next_id = max(vocabulary.next_id, id + 1)
    vocabulary.added[id] = token
    if id < vocabulary.rows:
        vocabulary.tokens[id] = token.content
        if vocabulary.types[id] not in (UNKNOWN, BYTE):
            vocabulary.types[id] = CONTROL if token.special or _looks_special(token.content) else USER_DEFINED
    return id


def _looks_special(content: str) -> bool:
    """Many models forget to flag the markers of their chat format."""
    return content.startswith(("<|", "<\uff5c")) and content.endswith(("|>", "\uff5c>"))


def _token(entry: object, *, is_special: bool = False) -> AddedToken:
    content = {"content": entry} if isinstance(entry, str) else expect(entry, dict, "a token")
    is_special = is_special or bool(content.get("special"))
    flags = {flag: expect(content[flag], bool, flag) for flag in FLAGS if content.get(flag) is not None}
    flags = {"normalized": not is_special, **flags, "special": is_special}
    return AddedToken(expect(content.get("content"), str, "a token's content"), **flags)


def _named(saved: Saved, vocabulary: Vocabulary) -> dict[str, AddedToken]:
    """The special tokens by role. One of a list has its place there for a role."""
    defaults = _DEFAULTS.get(saved.family, {})
    listed = {token.content for _, token in _listed(saved, {})}
    present = (role for role, content in defaults.items() if content in vocabulary.ids or content in listed)
    named = {role: AddedToken(defaults[role], special=True) for role in present}
    file_names = [SETTINGS_FILE] if _DECODER in saved.settings else [SETTINGS_FILE, _MAP_FILE]
    for name in file_names:
        if name not in saved.files:
            continue
        content = saved.settings if name == SETTINGS_FILE else read_object(saved.files[name])
        with reading(saved.files[name]):
            for role, entry in _entries_by_role(content):
                named[role] = AddedToken("") if entry is None else _token(entry, is_special=True)
    return {role: token for role, token in named.items() if token.content}


def _entries_by_role(content: Section) -> Iterator[tuple[str, object]]:
    for key, value in content.items():
        if key in _LISTS and isinstance(value, dict):
            yield from _entries_by_role(value)
        elif key in _LISTS and value is not None:
            yield from ((f"{key}[{index}]", entry) for index, entry in enumerate(expect(value, list, key)))
        elif key.endswith("_token") and not isinstance(value, bool) and not key.startswith("add_"):
            yield key.removesuffix("_token"), value


def _listed(saved: Saved, named: Mapping[str, AddedToken]) -> list[tuple[int, AddedToken]]:
    """With their stated ids. A later one overrides an earlier one."""
    listed = []
    if _DECODER not in saved.settings and _ADDED_FILE in saved.files:
        specials = {token.content: token for token in named.values()}
        with reading(saved.files[_ADDED_FILE]):
            for content, id in read_object(saved.files[_ADDED_FILE]).items():
                listed.append((_id(id), specials.get(content) or _token(content)))
    with reading(saved.source):
        for entry in expect(saved.outline.get("added_tokens") or [], list, "added_tokens"):
            listed.append((_id(expect(entry, dict, "a token").get("id")), _token(entry)))
    if decoder := saved.setting(_DECODER, dict):
        with reading(saved.files[SETTINGS_FILE]):
            listed += [(_id(int(id)), _token(entry)) for id, entry in decoder.items()]
    return [(id, token) for id, token in listed if token.content]


def _id(value: object) -> int:
    id = expect(value, int, "a token's id")
    if id < 0:
        raise ValueError(f"a token has the id {id}")
    return id


def _by_type(content: str, kind: int) -> AddedToken:
    return AddedToken(content, special=kind != USER_DEFINED)


def unusual_flags(vocabulary: Vocabulary) -> dict[str, list[int]]:
    """For each flag, the tokens that have it otherwise than their type suggests."""
    unusual: dict[str, list[int]] = {}
    for id, token in sorted(vocabulary.added.items()):
        usual = _by_type(token.content, vocabulary.types[id])
        for flag in FLAGS:
            if getattr(token, flag) != getattr(usual, flag):
                unusual.setdefault(flag, []).append(id)
    return unusual


def restored(stored: Stored, tokens: list[str]) -> dict[int, AddedToken]:
    kinds = (UNKNOWN, CONTROL, USER_DEFINED)
    ids = (id for id, kind in enumerate(stored.types) if kind in kinds)
    added = {id: _by_type(tokens[id], stored.types[id]) for id in ids if tokens[id] not in ("", padding_name(id))}
    if stored.extras is None:
        return stripping.restored(stored, added)
    for flag in FLAGS:
        unusual = stored.extras.get(flag)
        for id in unusual if isinstance(unusual, list) else ():
            if isinstance(id, int) and id in added:
                fields = added[id]._asdict()
                fields[flag] = not fields[flag]
                added[id] = AddedToken(**fields)
    return added
