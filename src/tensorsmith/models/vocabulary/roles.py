"""The tokens that have a role: to begin, to pad, to stand for the unknown, to stop generation."""

from __future__ import annotations

from collections.abc import Mapping

from tensorsmith.errors import some_of
from tensorsmith.models.config import GENERATION_FILE
from tensorsmith.models.vocabulary.framing import Frame
from tensorsmith.models.vocabulary.saved import Saved, expect, read_object, reading
from tensorsmith.models.vocabulary.stored import Stored
from tensorsmith.models.vocabulary.tokens import Vocabulary

# transformers' name, and GGUF's with its misspelling.
_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
_BERT_TOKENS = {"cls": "[CLS]", "sep": "[SEP]", "unk": "[UNK]", "pad": "[PAD]", "mask": "[MASK]"}
# llama.cpp stops at these, whatever the file says.
_ENDS_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
_KNOWN_ENDS = (
    *_ENDS_OF_TURN, "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOT>",
    "<|return|>", "<|call|>", "<\uff5cend▁of▁sentence\uff5c>",
)  # fmt: skip


def _renamed(named: Mapping[str, int]) -> dict[str, int]:
    return {name: named[role] for role, name in _NAMES.items() if role in named}


def ids_for_bert(named: Mapping[str, int], frame: Frame) -> dict[str, int]:
    """By GGUF's names. llama.cpp puts `bos` before each text and `seperator` after it."""
    ids = _renamed(named)
    framing = {"bos": frame.first, "eos": frame.last, "seperator": frame.last}
    return ids | {name: id for name, id in framing.items() if id is not None}


def ids_for_generation(saved: Saved, named: Mapping[str, int], frame: Frame, vocabulary: Vocabulary) -> dict[str, int]:
    """By GGUF's names. llama.cpp makes up a `bos` and an `eos` if there is none, so the config's serve too."""
    ids = _renamed(named)
    if stated := _in_vocabulary(saved.config.get("bos_token_id"), vocabulary):
        ids.setdefault("bos", stated[0])
    if frame.first is not None:
        ids["bos"] = frame.first
    ends = _in_vocabulary([frame.last, named.get("eos"), *_stated_ends(saved)], vocabulary)
    if not ends:
        vocabulary.warnings.append(
            "no end-of-text token is named, so llama.cpp will stop at a token of its own choice."
        )
        return ids
    return ids | {"eos": ends[0]} | _further_ends(ends[1:], vocabulary)


def _in_vocabulary(stated: object, vocabulary: Vocabulary) -> list[int]:
    """A config's default may be the id of another model's token."""
    return list(dict.fromkeys(id for id in _as_list(stated) if type(id) is int and 0 <= id < vocabulary.rows))


def _as_list(stated: object) -> list[object]:
    return stated if isinstance(stated, list) else [stated]


def _stated_ends(saved: Saved) -> list[object]:
    if GENERATION_FILE in saved.model_folder.names:
        file = saved.model_folder.child(GENERATION_FILE)
        if (own := read_object(file).get("eos_token_id")) is not None:
            with reading(file):
                return [expect(id, int, "eos_token_id") for id in _as_list(own)]
    return _as_list(saved.config.get("eos_token_id"))


def _further_ends(ends: list[int], vocabulary: Vocabulary) -> dict[str, int]:
    """GGUF has room for two, which go first to those that llama.cpp wouldn't recognise."""
    tokens = vocabulary.tokens
    ends = sorted(ends, key=lambda id: tokens[id] in _KNOWN_ENDS)
    if missed := [tokens[id] for id in ends[2:] if tokens[id] not in _KNOWN_ENDS]:
        vocabulary.warnings.append(
            f"GGUF has room for three end tokens, so llama.cpp won't stop at {some_of(missed)}, as transformers does."
        )
    chosen = sorted(ends[:2], key=lambda id: (tokens[id] not in _ENDS_OF_TURN, tokens[id] == "<|eom_id|>"))
    if len(chosen) == 1 and tokens[chosen[0]] not in _ENDS_OF_TURN:  # llama.cpp closes an interrupted turn with `eot`
        return {"eom": chosen[0]}
    return dict(zip(("eot", "eom"), chosen, strict=False))


def restored(stored: Stored, tokens: list[str], *, is_bert: bool) -> dict[str, int]:
    """By transformers' names."""
    ids = {role: id for role, name in _NAMES.items() if (id := stored.id(name)) is not None}
    if not is_bert:
        return ids
    ids.pop("eos", None)
    first = ids.pop("bos", stored.id("cls"))
    if first is not None:
        ids["cls"] = first
    usual = {role: tokens.index(token) for role, token in _BERT_TOKENS.items() if token in tokens}
    return usual | ids
