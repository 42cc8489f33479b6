"""SentencePiece's BPE, as Llama 2, Mistral, Phi-3 and Gemma have it.

llama.cpp has no merges for this kind. It joins the two neighbours that make the token with the highest score.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Container, Iterator
from itertools import groupby

from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.config import Section
from tensorsmith.models.tokenizer_json import TokenizerJson
from tensorsmith.models.vocabulary.saved import Saved, lacking
from tensorsmith.models.vocabulary.sentencepiece_model import SentencePieceModel
from tensorsmith.models.vocabulary.stored import Stored
from tensorsmith.models.vocabulary.tokens import (
    BYTE,
    CONTROL,
    NORMAL,
    SPACE,
    UNKNOWN,
    USER_DEFINED,
    AddedToken,
    Pipeline,
    Vocabulary,
)

MODEL = "llama"
_UNMERGED = -(2.0**100)  # the score of a token that no merge makes
_LARGEST_TIE = 256
_LONGEST_PIECE = 512  # that SentencePiece's trainer allows. Trying each cut of a longer one would be slow

_PREPEND = {"type": "Prepend", "prepend": SPACE}
_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_DOUBLE_FIRST_SPACE = {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE}"}, "content": 2 * SPACE}
_TIKTOKEN_START = b"IQ== 0"  # "!" in base64, with its rank
# A prepend scheme says where a space is put before text. llama.cpp has "legacy", which is before every stretch of it,
# and "never". Metaspace has "never" and the two whose differences from "legacy" follow.
_LEGACY = "legacy"
_DIFFERENCES = {
    "always": "even if it starts with one",
    "first": "even if it starts with one or follows a special token",
}


def read(saved: Saved, vocabulary: Vocabulary) -> None:
    if saved.document is None:
        scheme, scores = _read_model(saved, vocabulary)
    else:
        scheme, scores = _scheme_of(saved), _read_document(saved.document, vocabulary)
        _check_word_splitting(saved, vocabulary)
    _mark_bytes(vocabulary)
    scheme = _as_loaded(scheme, saved)
    if scheme in _DIFFERENCES:
        vocabulary.warnings.append(
            f"llama.cpp puts a space before text {_DIFFERENCES[scheme]}, as SentencePiece does. transformers 5 "
            f"doesn't, so such text starts with other tokens there."
        )
    vocabulary.extras["prepend_scheme"] = scheme
    vocabulary.entries["add_space_prefix"] = Value.of("bool", scheme != "never")
    vocabulary.entries["scores"] = Value.of_numbers("float32", scores)


def _read_model(saved: Saved, vocabulary: Vocabulary) -> tuple[str, array[float]]:
    if saved.source.head.startswith(_TIKTOKEN_START):
        raise ArgumentError(
            f"{saved.source.path} is tiktoken's, and doesn't say how text is split. Add tokenizer.json."
        )
    model = SentencePieceModel(saved.source)
    if model.algorithm != "BPE":
        raise lacking(f"SentencePiece's {model.algorithm} algorithm for this architecture")
    if model.normalizer:
        raise lacking(f"SentencePiece's normalizer {model.normalizer!r}")
    if model.removes_extra_spaces:
        raise lacking("SentencePiece's remove_extra_whitespaces")
    if model.puts_spaces_last or not model.escapes_spaces:
        raise lacking("SentencePiece's treat_whitespace_as_suffix, and always escapes spaces")
    vocabulary.add([{piece: id for id, piece in enumerate(model.pieces)}])
    for id, kind in enumerate(model.types[: vocabulary.rows]):
        vocabulary.types[id] = kind
        if kind in (UNKNOWN, CONTROL, USER_DEFINED):
            vocabulary.added[id] = AddedToken(model.pieces[id], special=kind != USER_DEFINED)
    scores = model.scores + array("f", [_UNMERGED]) * (vocabulary.rows - len(model.scores))
    scheme = "first" if saved.setting("legacy", bool) is False else _LEGACY
    if not model.adds_space or saved.family == "Gemma":
        scheme = "never"
    return scheme, scores[: vocabulary.rows]


def _read_document(document: TokenizerJson, vocabulary: Vocabulary) -> array[float]:
    """A token's score is minus the rank of the first merge that makes it."""
    model = document.outline["model"]
    if not model.get("byte_fallback"):
        raise lacking("BPE that is neither byte-level nor falls back to bytes")
    vocabulary.add(document.tokens())
    scores, rank = array("f", [_UNMERGED]) * vocabulary.rows, 0
    for pairs in document.merges():
        for id in vocabulary.merged_ids(pairs):
            rank += 1
            if id < vocabulary.rows and scores[id] == _UNMERGED:
                scores[id] = -rank
    unknown = vocabulary.ids.get(model.get("unk_token"), vocabulary.rows)
    if unknown < vocabulary.rows:
        vocabulary.types[unknown] = UNKNOWN
    return scores


def _scheme_of(saved: Saved) -> str:
    """By tokenizer.json."""
    normalizers, steps = saved.steps("normalizer"), saved.steps("pre_tokenizer")
    if _ESCAPE in normalizers:  # which leaves no space to split at
        steps = [step for step in steps if step.get("pattern") != {"String": " "} or step.get("invert")]
    if not steps and normalizers in ([_PREPEND, _ESCAPE], [_ESCAPE, _PREPEND], [_ESCAPE]):
        return _LEGACY if _PREPEND in normalizers else "never"
    if [(step["type"], step.get("replacement")) for step in steps] != [("Metaspace", SPACE)]:
        raise lacking("the pre-tokenizer", steps) if steps else lacking("the normalizer", normalizers)
    scheme = steps[0].get("prepend_scheme", "always") if steps[0].get("add_prefix_space", True) else "never"
    if scheme not in ("never", *_DIFFERENCES):
        raise lacking("the pre-tokenizer", steps)
    if normalizers == [_ESCAPE, _DOUBLE_FIRST_SPACE] and scheme == "always":
        return _LEGACY
    if normalizers not in ([], [_ESCAPE]):
        raise lacking("the normalizer", normalizers)
    return str(scheme)


def _as_loaded(scheme: str, saved: Saved) -> str:
    """For a Llama model, transformers 5's LlamaTokenizer goes by tokenizer_config.json."""
    if saved.family != "Llama" or saved.model_type != "llama":
        return scheme
    adds_space = saved.setting("add_prefix_space", bool)
    if adds_space is False or (adds_space is None and scheme == "never"):
        return "never"
    return "always" if saved.setting("legacy", bool) else "first"


def _check_word_splitting(saved: Saved, vocabulary: Vocabulary) -> None:
    """llama.cpp doesn't split at spaces. That is the same, unless a token spans one."""
    for step in saved.steps("pre_tokenizer"):
        splits = step["type"] == "Metaspace" and step.get("split", True)
        if splits and any(SPACE in token[1:] for token in vocabulary.ids):
            raise lacking("the pre-tokenizer", step)


def _mark_bytes(vocabulary: Vocabulary) -> None:
    for byte in range(256):
        id = vocabulary.ids.get(f"<0x{byte:02X}>")
        if id is not None and id < vocabulary.rows:
            vocabulary.types[id] = BYTE
        elif id is None and not (byte < 128 and chr(byte) in vocabulary.ids):
            raise ArgumentError(
                f"llama.cpp needs a token for each byte to fall back to, and <0x{byte:02X}> is missing."
            )


def finish(saved: Saved, vocabulary: Vocabulary) -> None:
    _respell_spaces(vocabulary)
    _check_unmerged(vocabulary)
    normalized = [token.content for token in vocabulary.added.values() if token.normalized]
    if normalized and vocabulary.extras["prepend_scheme"] == _LEGACY:
        vocabulary.warnings.append(
            f"transformers finds the normalized tokens {some_of(normalized)} only after a space, which they swallow. "
            f"llama.cpp finds them anywhere, and puts a space after them."
        )


def _respell_spaces(vocabulary: Vocabulary) -> None:
    """llama.cpp finds and prints a user-defined token as it is spelled, so one with SPACE needs care."""
    for id, token in list(vocabulary.added.items()):
        if vocabulary.types[id] != USER_DEFINED or SPACE not in token.content:
            continue
        if id < vocabulary.own_size:  # merges make it, as they do Gemma's runs of spaces
            vocabulary.types[id] = NORMAL
            del vocabulary.added[id]
        elif token.normalized:
            vocabulary.tokens[id] = token.content.replace(SPACE, " ")


def _check_unmerged(vocabulary: Vocabulary) -> None:
    scores = vocabulary.entries["scores"].elements()
    rows = zip(vocabulary.tokens, vocabulary.types, scores, strict=True)
    unmerged = (token for token, kind, score in rows if score == _UNMERGED and kind == NORMAL)
    if joinable := [token for token in unmerged if _halves(token, vocabulary.ids)]:
        vocabulary.warnings.append(
            f"no merge makes {some_of(joinable)}, but llama.cpp joins any two pieces that spell a token."
        )


def check(stored: Stored) -> list[str]:
    stored.require("scores", "float32[]", for_each_token=True)
    return []


def adds_bos(stored: Stored) -> bool:
    return True


def spellings(stored: Stored) -> list[str]:
    tokens = list(stored.tokens)
    for id in _runs_of_spaces(stored):
        tokens[id], stored.types[id] = SPACE * len(tokens[id]), NORMAL
    return tokens


def _runs_of_spaces(stored: Stored) -> list[int]:
    """Other converters spell Gemma's plainly, as user-defined. In transformers, the very first merges make them."""
    if stored.extras is not None:
        return []
    return [id for id, token in enumerate(stored.tokens) if token and not token.strip(" ")]


def pipeline(stored: Stored, tokens: list[str]) -> Pipeline:
    adds_space = stored.flag("add_space_prefix", True)
    scheme = (stored.extras or {}).get("prepend_scheme")
    decoders: list[Section] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    normalizer: Section | None = _ESCAPE
    pre_tokenizer = None
    if adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        normalizer = {"type": "Sequence", "normalizers": [_PREPEND, _ESCAPE]}
    if adds_space and scheme in tuple(_DIFFERENCES):  # it is any JSON, and may not be hashable
        normalizer = None
        pre_tokenizer = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    unknown = stored.id("unknown")
    model = {"type": "BPE", "unk_token": tokens[unknown] if unknown is not None else None}
    return Pipeline(
        normalizer,
        pre_tokenizer,
        decoder={"type": "Sequence", "decoders": decoders},
        model={**model, "fuse_unk": True, "byte_fallback": True},
        merges=_merges(stored, tokens),
    )


def _merges(stored: Stored, tokens: list[str]) -> Iterator[tuple[str, str]]:
    """Every way to make each token, by falling score."""
    scores, known = array("f", stored.elements("scores")), set(tokens)
    for id in _runs_of_spaces(stored):
        scores[id] = math.inf
    ids = [id for id, score in enumerate(scores[: len(tokens)]) if score > _UNMERGED]
    ids = [id for id in ids if stored.types[id] in (NORMAL, USER_DEFINED)]
    ids.sort(key=scores.__getitem__, reverse=True)
    for _, group in groupby(ids, scores.__getitem__):
        tied = list(group)
        pairs = (pair for id in tied for pair in _halves(tokens[id], known))
        # Among equal scores, a token grows from the left. Where most are equal, only the ids tell the order.
        if 1 < len(tied) <= _LARGEST_TIE:
            yield from sorted(pairs, key=lambda pair: (-len(pair[0]), -len(pair[1])))
        else:
            yield from pairs


def _halves(token: str, known: Container[str]) -> list[tuple[str, str]]:
    cuts = range(len(token) - 1, 0, -1) if len(token) <= _LONGEST_PIECE else ()
    return [(token[:cut], token[cut:]) for cut in cuts if token[cut:] in known and token[:cut] in known]
