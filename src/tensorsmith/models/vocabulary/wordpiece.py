"""BERT's WordPiece. transformers marks the pieces that continue a word, and llama.cpp those that start one."""

from __future__ import annotations

import re

from tensorsmith.errors import ArgumentError, some_of
from tensorsmith.models.config import Section
from tensorsmith.models.vocabulary.saved import Saved, lacking, read_lines
from tensorsmith.models.vocabulary.stored import Stored, UnrestorableError
from tensorsmith.models.vocabulary.tokens import NORMAL, SPACE, USER_DEFINED, Pipeline, Vocabulary

MODEL = "bert"
_CONTINUATION = "##"
_FAMILIES = ("Bert", "DistilBert", "Electra", "MobileBert")  # which take their normalizer from tokenizer_config.json
_NORMALIZER = {
    "type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "strip_accents": None,
    "lowercase": True,
}  # fmt: skip
_SETTINGS = {
    "lowercase": "do_lower_case",
    "strip_accents": "strip_accents",
    "handle_chinese_chars": "tokenize_chinese_chars",
}
# Two letters of an Indic script, Thai or Korean. An English vocabulary has only single ones.
_MARKED_SCRIPTS = "[\u0900-\u0e7f\u1100-\u11ff]{2}"


def read(saved: Saved, vocabulary: Vocabulary) -> None:
    if saved.document is None and saved.family not in _FAMILIES:
        raise saved.unknown_class()
    _check_normalizer(saved)
    if saved.document is None:
        lines = read_lines(saved.source, steps_each=10)
        vocabulary.add([{line.rstrip(): id for id, line in enumerate(lines) if line}])
    else:
        _check_splitting(saved)
        vocabulary.add(saved.document.tokens())
    if re.search(_MARKED_SCRIPTS, " ".join(vocabulary.ids)):
        vocabulary.warnings.append(
            "llama.cpp keeps combining marks and cuts Hangul syllables short, so Korean, Thai and Indic text gets "
            "other tokens than in transformers."
        )


def _check_normalizer(saved: Saved) -> None:
    normalizer = _normalizer(saved)
    if not normalizer["lowercase"] or normalizer["strip_accents"] is False:
        kept = "accents" if normalizer["lowercase"] else "capitals"
        raise ArgumentError(
            f"the tokenizer keeps {kept}, and llama.cpp's WordPiece always lower-cases text and strips its accents, "
            f"so it would give other tokens. Only uncased models are converted."
        )
    if not normalizer["handle_chinese_chars"] or not normalizer["clean_text"]:
        raise lacking("the normalizer", normalizer)


def _normalizer(saved: Saved) -> Section:
    steps = saved.steps("normalizer") if saved.document else [_NORMALIZER]
    if [step["type"] for step in steps] != ["BertNormalizer"]:
        raise lacking("WordPiece with the normalizer", steps)
    if saved.family not in _FAMILIES:
        return _NORMALIZER | steps[0]
    stated = {key: saved.setting(name, bool) for key, name in _SETTINGS.items()}
    return _NORMALIZER | {key: value for key, value in stated.items() if value is not None}


def _check_splitting(saved: Saved) -> None:
    steps, prefix = saved.steps("pre_tokenizer"), saved.outline["model"].get("continuing_subword_prefix")
    if steps != [{"type": "BertPreTokenizer"}]:
        raise lacking("WordPiece with the pre-tokenizer", steps)
    if prefix != _CONTINUATION:
        raise lacking("WordPiece with the continuing_subword_prefix", prefix)


def finish(saved: Saved, vocabulary: Vocabulary) -> None:
    tokens = vocabulary.tokens
    for id, token in enumerate(tokens):
        if token and vocabulary.types[id] == NORMAL:
            is_continuation = token.startswith(_CONTINUATION) and token != _CONTINUATION
            tokens[id] = token.removeprefix(_CONTINUATION) if is_continuation else SPACE + token
    if words := [each.content for each in vocabulary.added.values() if each.normalized and not each.special]:
        vocabulary.warnings.append(
            f"llama.cpp finds the added tokens {some_of(words)} only as they are spelled, and transformers in any case."
        )


def check(stored: Stored) -> list[str]:
    if stored.text("token_type") is None:
        raise UnrestorableError("the file doesn't say which tokens are special")
    return []


def adds_bos(stored: Stored) -> bool:
    return True


def spellings(stored: Stored) -> list[str]:
    return [_spelling(token, kind) for token, kind in zip(stored.tokens, stored.types, strict=True)]


def _spelling(token: str, kind: int) -> str:
    if kind in (NORMAL, USER_DEFINED) and token.startswith(SPACE) and token != SPACE:
        return token.removeprefix(SPACE)
    is_bracketed = token.startswith("[") and token.endswith("]")  # older converters left [unused0] as it is
    return _CONTINUATION + token if kind == NORMAL and not is_bracketed else token


def pipeline(stored: Stored, tokens: list[str]) -> Pipeline:
    unknown = stored.id("unknown")
    return Pipeline(
        normalizer=_NORMALIZER,
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": _CONTINUATION, "cleanup": True},
        model={
            "type": "WordPiece",
            "unk_token": "[UNK]" if unknown is None else tokens[unknown],
            "continuing_subword_prefix": _CONTINUATION,
            "max_input_chars_per_word": 100,
        },
    )
