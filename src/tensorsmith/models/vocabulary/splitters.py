"""The pre-tokenizers that are compiled into llama.cpp, which `tokenizer.ggml.pre` chooses among.

Each is known by its regular expressions, which cut the text one after another before its bytes are spelled as letters.
"""

from __future__ import annotations

from typing import NamedTuple

from tensorsmith.models.config import Section
from tensorsmith.models.vocabulary.saved import lacking

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _like_gpt4(number: str, letters: str = r"\p{L}+", signs: str = r" ?[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    return "|".join((_CONTRACTION, _LEAD + letters, number, signs, _WHITE_SPACE))


def _by_case(number: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join((*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITE_SPACE))


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN35 = _like_gpt4(_DIGIT, r"[\p{L}\p{M}]+", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_SEED_CODER = _like_gpt4(r"\p{N}{1}", signs=r" ?[^\s\p{L}\p{N}\r\n]+")
_BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    + _WHITE_SPACE,
)
_BLIND_TO_CASE = "at a word's combining marks, as in Hindi or Thai, and by the case of ASCII letters only"


class Splitter(NamedTuple):
    name: str
    patterns: tuple[str, ...]
    aliases: str = ""  # other names under which llama.cpp does the same
    ignores_merges: bool = False  # a word that is in the vocabulary is taken whole
    adds_bos: bool = False  # unless the file says otherwise
    flaw: str | None = None  # how llama.cpp's imitation differs, as it follows "splits text"


SPLITTERS = (
    Splitter(
        "gpt-2",
        (_GPT2,),
        "phi-2 jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code roberta-bpe gigachat a.x-4.0 mellum "
        "modern-bert exaone4 mpt olmo jais trillion granite-docling",
    ),
    Splitter("smollm", (_DIGIT, _GPT2), "starcoder refact command-r codeshell exaone minerva-7b"),
    Splitter(
        "llama-bpe",
        (_like_gpt4(_THREE_DIGITS),),
        "llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano",
        ignores_merges=True,
        adds_bos=True,
    ),
    Splitter("dbrx", (_like_gpt4(_THREE_DIGITS),), "smaug-bpe glm4 chatglm-bpe"),
    Splitter(
        "qwen2",
        (_like_gpt4(_DIGIT),),
        "deepseek-r1-qwen kormo f2llmv2 megrez stablelm2 hunyuan solar-open grok-2 bailingmoe bailingmoe2 llada-moe",
    ),
    Splitter("qwen35", (_QWEN35,)),
    Splitter("seed-coder", (_SEED_CODER,)),
    Splitter("tekken", (_by_case(_DIGIT),), ignores_merges=True, adds_bos=True, flaw=_BLIND_TO_CASE),
    Splitter(
        "gpt-4o", (_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),), "llama4 kanana2 minimax-m2", flaw=_BLIND_TO_CASE
    ),
    Splitter("deepseek-coder", _DEEPSEEK_CODER, flaw="at an ideographic space, U+3000, as at any other space"),
    Splitter(
        "deepseek-v3", _DEEPSEEK_V3, "hunyuan-dense joyai-llm", flaw="at a tilde, which it doesn't count as a symbol"
    ),
    Splitter("bloom", (_BLOOM,), "poro-chat gpt3-finnish"),
    Splitter("viking", (_BLOOM, _DIGIT)),
)
# tiktoken's way to write the same expressions.
_POSSESSIVE = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|%s| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
_SAME_AS = {_POSSESSIVE % number: _like_gpt4(number) for number in (_DIGIT, _THREE_DIGITS)}


def named(name: str | None) -> Splitter | None:
    return next((each for each in SPLITTERS if name in (each.name, *each.aliases.split())), None)


def matching(steps: list[Section], *, ignores_merges: bool) -> Splitter:
    """For the steps of a pre-tokenizer. One that treats merges in the other way is the second choice."""
    patterns = _patterns(steps)
    found = [each for each in SPLITTERS if each.patterns == patterns]
    if not found:
        raise lacking("the pre-tokenizer", steps)
    return min(found, key=lambda each: each.ignores_merges != ignores_merges)


def _patterns(steps: list[Section]) -> tuple[str | None, ...] | None:
    *splits, last = steps
    if last["type"] != "ByteLevel":  # a later step would see the bytes' letters, and not the text
        return None
    patterns = tuple(map(_pattern, splits))
    return (*patterns, _GPT2) if last.get("use_regex", True) else patterns


def _pattern(step: Section) -> str | None:
    if step["type"] == "Digits":
        return _DIGIT if step.get("individual_digits") else None
    if step["type"] != "Split" or "Regex" not in step["pattern"]:
        return None
    pattern: str = step["pattern"]["Regex"].replace("\r", r"\r").replace("\n", r"\n")
    pattern = _SAME_AS.get(pattern, pattern)
    # To keep only the matches is to isolate them, if they cover any text.
    keeps_matches = step["behavior"] == "Removed" and step.get("invert")
    covers_text = pattern.startswith((_CONTRACTION, _LEAD)) or pattern == _GPT2
    return pattern if step["behavior"] == "Isolated" or (keeps_matches and covers_text) else None


def byte_level_step(*, use_regex: bool) -> Section:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def pre_tokenizer(splitter: Splitter) -> Section:
    """As tokenizer.json has it."""
    steps = [_step(pattern) for pattern in splitter.patterns if pattern != _GPT2]
    last = byte_level_step(use_regex=_GPT2 in splitter.patterns)
    return {"type": "Sequence", "pretokenizers": [*steps, last]} if steps else last


def _step(pattern: str) -> Section:
    if pattern == _DIGIT:
        return {"type": "Digits", "individual_digits": True}
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
