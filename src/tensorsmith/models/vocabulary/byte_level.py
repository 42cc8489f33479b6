"""Byte-level BPE, as GPT-2, Llama 3 and Qwen have it."""

from __future__ import annotations

from collections.abc import Iterator

from tensorsmith.errors import ArgumentError
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.tokenizer_json import TokenizerJson
from tensorsmith.models.vocabulary import splitters
from tensorsmith.models.vocabulary.saved import Saved, lacking, read_lines, reading
from tensorsmith.models.vocabulary.splitters import Splitter
from tensorsmith.models.vocabulary.stored import Stored, UnrestorableError
from tensorsmith.models.vocabulary.tokens import Pipeline, Vocabulary

MODEL = "gpt2"
_SPLITTERS = {"GPT2": "gpt-2", "Qwen2": "qwen2"}  # of the classes that need no tokenizer.json
_BYTES_IN_UTF8 = 243  # the other byte values occur in no valid text
_BATCH = 2048


def read(saved: Saved, vocabulary: Vocabulary) -> None:
    splitter = _splitter(saved, vocabulary)
    if saved.family == "GPT2":
        vocabulary.extras["is_gpt2_class"] = True
    vocabulary.entries["pre"] = Value.of("string", splitter.name)
    if splitter.flaw:
        vocabulary.warnings.append(f"llama.cpp's {splitter.name!r} splits text {splitter.flaw}, unlike transformers.")
    if saved.document is not None:
        vocabulary.add(saved.document.tokens())
        vocabulary.entries["merges"] = Value.of_strings(_joined(saved.document.merges(), vocabulary))
        _check_alphabet(saved, vocabulary)
        return
    if "merges.txt" not in saved.files:
        raise ArgumentError(f"{saved.source.path} needs merges.txt beside it. Copy that from the original model.")
    document = TokenizerJson(saved.source)
    if document.outline != {}:
        raise ValueError("it must map tokens to their ids")
    vocabulary.add(document.tokens())
    with reading(saved.files["merges.txt"]):
        vocabulary.entries["merges"] = Value.of_strings(_joined(_merges_in_text(saved), vocabulary))


def finish(saved: Saved, vocabulary: Vocabulary) -> None:
    """Nothing is respelled. But merges.txt, unlike JSON, doesn't show by itself that it has been cut short."""
    merges = vocabulary.entries["merges"].length
    made = vocabulary.own_size - 256 - len(vocabulary.added)  # the tokens that need a merge
    if saved.document is None and merges < 0.9 * made:
        vocabulary.warnings.append(f"merges.txt has only {merges:,} merges for {made:,} tokens. It may be cut short.")


def _splitter(saved: Saved, vocabulary: Vocabulary) -> Splitter:
    steps, normalizers = saved.steps("pre_tokenizer"), saved.steps("normalizer")
    adds_space = saved.family in _SPLITTERS and saved.setting("add_prefix_space", bool)
    if adds_space or any(step.get("add_prefix_space") for step in steps):
        raise lacking("add_prefix_space for byte-level BPE")
    if others := [step for step in normalizers if step["type"] != "NFC"]:
        raise lacking("the normalizer", *others)
    if saved.document is None:
        splitter = splitters.named(_SPLITTERS.get(saved.family))
        if splitter is None:
            raise saved.unknown_class()
        vocabulary.extras["nfc"] = saved.family == "Qwen2"
        return splitter
    # llama.cpp doesn't compose accents, but nearly all text has them composed already.
    vocabulary.extras["nfc"] = bool(normalizers)
    ignores_merges = bool(saved.outline["model"].get("ignore_merges"))
    splitter = splitters.matching(steps, ignores_merges=ignores_merges)
    if splitter.ignores_merges != ignores_merges:
        vocabulary.extras["ignore_merges"] = ignores_merges
        vocabulary.warnings.append(
            f"llama.cpp's {splitter.name!r} has ignore_merges {'off' if ignores_merges else 'on'}, unlike the "
            f"tokenizer. They differ on any word that is one token, if the merges don't lead to that token."
        )
    return splitter


def _merges_in_text(saved: Saved) -> Iterator[list[list[str]]]:
    lines = read_lines(saved.files["merges.txt"], steps_each=4)
    for start in range(0, len(lines), _BATCH):
        yield [line.split(" ") for line in lines[start : start + _BATCH] if line and not line.startswith("#version")]


def _joined(batches: Iterator[list[list[str]]], vocabulary: Vocabulary) -> Iterator[list[str]]:
    """A merge that has a space of its own can't be stored. It never applies, since spaces are spelled otherwise."""
    for pairs in batches:
        vocabulary.merged_ids(pairs)
        yield [merge for merge in map(" ".join, pairs) if merge.count(" ") == 1]


def _check_alphabet(saved: Saved, vocabulary: Vocabulary) -> None:
    unknown = saved.outline["model"].get("unk_token")
    if unknown and sum(len(token) == 1 for token in vocabulary.ids) < _BYTES_IN_UTF8:
        vocabulary.warnings.append(
            f"some bytes have no token. llama.cpp drops them, and transformers gives {unknown!r}."
        )


def check(stored: Stored) -> list[str]:
    splitter = _stored_splitter(stored)
    stored.require("merges", "string[]")
    if stored.metadata.get("general.architecture") == "qwen2" and splitter.name != "qwen2":
        return [
            f"the tokenizer splits text as {splitter.name!r} does, but for a qwen2 model AutoTokenizer of "
            f"transformers 5 imposes Qwen2's way. Load it with PreTrainedTokenizerFast."
        ]
    return []


def adds_bos(stored: Stored) -> bool:
    return _stored_splitter(stored).adds_bos


def _stored_splitter(stored: Stored) -> Splitter:
    name = stored.text("pre")
    if name in (None, "default"):
        raise UnrestorableError("the file names no pre-tokenizer")
    splitter = splitters.named(name)
    if splitter is None:
        raise UnrestorableError(f"its splitter {name!r} is unknown")
    return splitter


def spellings(stored: Stored) -> list[str]:
    return stored.tokens


def pipeline(stored: Stored, tokens: list[str]) -> Pipeline:
    splitter, extras = _stored_splitter(stored), stored.extras or {}
    composes = extras.get("nfc", stored.text("pre") in ("qwen2", "qwen35", "deepseek-r1-qwen"))
    return Pipeline(
        normalizer={"type": "NFC"} if composes else None,
        pre_tokenizer=splitters.pre_tokenizer(splitter),
        decoder=splitters.byte_level_step(use_regex=True),
        model={"type": "BPE", "ignore_merges": bool(extras.get("ignore_merges", splitter.ignores_merges))},
        merges=_usable_merges(stored, set(tokens)),
    )


def _usable_merges(stored: Stored, known: set[str]) -> Iterator[tuple[str, str]]:
    """llama.cpp bears with a merge of unknown tokens, for which transformers would refuse the file."""
    for merge in stored.elements("merges"):
        left, _, right = merge.partition(" ")
        if left in known and right in known and left + right in known:
            yield left, right
