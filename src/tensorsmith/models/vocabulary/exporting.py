"""From a tokenizer's files to GGUF metadata."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from tensorsmith.base import limits
from tensorsmith.base.scope import Scope
from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.config import Section
from tensorsmith.models.vocabulary import added, byte_level, chat, framing, roles, sentencepiece, stripping, wordpiece
from tensorsmith.models.vocabulary.framing import Frame
from tensorsmith.models.vocabulary.saved import Saved, expect, lacking, reading
from tensorsmith.models.vocabulary.tokens import EXTRAS_KEY, PREFIX, UNUSED, Vocabulary, padding_name
from tensorsmith.storage.places import Place

_BATCH = 4096


class Exported(NamedTuple):
    entries: dict[str, Value]
    warnings: list[str]


class _Kind(Protocol):
    MODEL: str

    def read(self, saved: Saved, vocabulary: Vocabulary) -> None:
        """Take the tokens of the tokenizer's model, and refuse what llama.cpp would do differently."""

    def finish(self, saved: Saved, vocabulary: Vocabulary) -> None:
        """Respell the tokens, once the added ones are among them."""


_BY_FILE: dict[str, _Kind] = {"tokenizer.model": sentencepiece, "vocab.json": byte_level, "vocab.txt": wordpiece}


def to_gguf(folders: Sequence[Place], scope: Scope, config: Section, rows: int) -> Exported:
    """The tokenizer is that of the first folder, and the model's own is the last. `rows` are the embedding's."""
    limits.ENTRIES.check(rows, f"the vocabulary of {folders[-1]}")
    saved, vocabulary = Saved(folders, scope, config), Vocabulary(rows)
    templates = chat.templates_in(saved)
    with reading(saved.source):
        kind = _kind_of(saved)
        kind.read(saved, vocabulary)
        named = added.gather(saved, vocabulary)
        frame = framing.frame_of(saved, named, vocabulary.warnings)
        _fit_to_rows(vocabulary, needed=(frame.first, frame.last, named.get("eos")), templates=templates.values())
        if kind is wordpiece:
            ids = roles.ids_for_bert(_with_bert_roles(saved, named, frame, vocabulary), frame)
        else:
            ids = roles.ids_for_generation(saved, named, frame, vocabulary)
        kind.finish(saved, vocabulary)
        name = stripping.model_name(saved.model_type, vocabulary, keeps_spaces=kind is not wordpiece)
        own = _token_entries(vocabulary) | vocabulary.entries | _role_entries(ids, frame, rows)
    extras = vocabulary.extras | added.unusual_flags(vocabulary)
    own = {"model": Value.of("string", kind.MODEL), "pre": Value.of("string", "default")} | own
    entries = {stripping.NAME_KEY: Value.of("string", name)} | {PREFIX + key: value for key, value in own.items()}
    entries |= chat.entries(templates) | {EXTRAS_KEY: Value.of("string", json.dumps(extras))}
    return Exported(entries, vocabulary.warnings)


def _kind_of(saved: Saved) -> _Kind:
    if saved.document is None:
        return _BY_FILE[saved.source.path.name]
    model = expect(saved.outline.get("model"), dict, "its model")
    name = model.get("type") or _untyped_model(model)
    if name == "WordPiece":
        return wordpiece
    if name != "BPE":
        raise lacking(f"the {expect(name, str, 'the type of its model')} tokenizer for this architecture")
    if model.get("merges") != []:  # which is what the outline leaves of them
        raise ValueError("its model has no list of merges")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise lacking(f"BPE with the {key}", model[key])
    if any(step["type"] == "ByteLevel" for step in saved.steps("pre_tokenizer")):
        return byte_level
    return sentencepiece


def _untyped_model(model: Section) -> str:
    """Early files leave the type to be told from the fields."""
    telltales = {"merges": "BPE", "max_input_chars_per_word": "WordPiece", "unk_id": "Unigram"}
    return next((name for key, name in telltales.items() if key in model), "WordLevel")


def _with_bert_roles(saved: Saved, named: dict[str, int], frame: Frame, vocabulary: Vocabulary) -> dict[str, int]:
    unknown = saved.outline.get("model", {}).get("unk_token")
    if unknown in vocabulary.ids:
        named = named | {"unk": vocabulary.ids[unknown]}
    if frame.first is None or frame.last is None or named.get("unk", vocabulary.rows) >= vocabulary.rows:
        raise lacking("WordPiece without [UNK], or without [CLS] and [SEP] around each text")
    return named


def _fit_to_rows(vocabulary: Vocabulary, needed: Collection[int | None], templates: Collection[str]) -> None:
    """A special token that nothing uses may lie past the rows, as Gemma 3's for images does."""
    rows = vocabulary.rows
    past = {id: token for token, id in vocabulary.ids.items() if id >= rows}
    if any(id is not None and id not in past and not 0 <= id < rows for id in needed):
        raise ValueError("its post-processor adds a token that the vocabulary lacks")
    specials = (id for id in past if id in vocabulary.added and vocabulary.added[id].special)
    spare = {id for id in specials if id not in needed and not any(past[id] in text for text in templates)}
    if used := [past[id] for id in sorted(past.keys() - spare)]:
        raise ArgumentError(
            f"the tokenizer has ids up to {max(past):,}, but the model's embedding has {rows:,} rows, and so none for "
            f"{some_of(used)}. Use the tokenizer that the model was trained with, or save the model again after "
            f"resize_token_embeddings."
        )
    if spare:
        left_out = [vocabulary.added.pop(id).content for id in sorted(spare)]
        vocabulary.warnings.append(f"the embedding has no row for the special {some_of(left_out)}, which is left out.")


def _token_entries(vocabulary: Vocabulary) -> dict[str, Value]:
    vocabulary.ids.clear()  # to make room
    _make_distinct(vocabulary)
    tokens = vocabulary.tokens
    batches = (tokens[start : start + _BATCH] for start in range(0, len(tokens), _BATCH))
    return {"tokens": Value.of_strings(batches), "token_type": Value.of_numbers("int32", vocabulary.types)}


def _make_distinct(vocabulary: Vocabulary) -> None:
    """llama.cpp aborts if two tokens are spelled alike, and to it a NUL ends one. Added tokens keep their spelling."""
    tokens, types = vocabulary.tokens, vocabulary.types
    taken = {tokens[id] for id in vocabulary.added}
    vacant = []
    for id, token in enumerate(tokens):
        if not token or "\0" in token or (token in taken and id not in vocabulary.added):
            vacant.append(id)
        taken.add(token)
    lost = [tokens[id] for id in vacant if tokens[id]]
    for id in vacant:
        name = padding_name(id)
        while name in taken:
            name += "_"
        tokens[id], types[id] = name, UNUSED
    if lost:
        vocabulary.warnings.append(f"llama.cpp can't tell {some_of(lost)} from other tokens, so they are left unused.")


def _role_entries(ids: dict[str, int], frame: Frame, rows: int) -> dict[str, Value]:
    entries = {f"{name}_token_id": Value.of("uint32", id) for name, id in ids.items() if id < rows}
    adds = {"bos": frame.first is not None, "eos": frame.last is not None, "sep": frame.separates}
    return entries | {f"add_{name}_token": Value.of("bool", value) for name, value in adds.items()}
