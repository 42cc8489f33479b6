"""What a tokenizer's files become in GGUF, and what is refused."""

import copy
import json
import random
from contextlib import suppress

import pytest
import tiny_tokenizers as tiny
from tiny_tokenizers import byte_level_step, entry, exported, saved, split, write

from tensorsmith.base.limits import LimitError
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.vocabulary import from_gguf

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
SIZE = len(tiny.byte_level()["model"]["vocab"])


def with_model(content, **changes):
    return content | {"model": content["model"] | changes}


def test_added_tokens_are_typed_and_spare_rows_get_names_of_their_own(tmp_path):
    content = tiny.with_added(tiny.byte_level(), "<think>", "<|fim|>", f"[PAD{SIZE + 4}]")
    result = exported(saved(tmp_path, content), rows=SIZE + 5)
    assert entry(result, "tokens")[SIZE + 3 :] == [f"[PAD{SIZE + 3}]", f"[PAD{SIZE + 4}]_"]
    assert entry(result, "token_type")[:3] == [CONTROL, CONTROL, NORMAL]
    assert entry(result, "token_type")[SIZE:] == [USER_DEFINED, CONTROL, USER_DEFINED, UNUSED, UNUSED]
    assert [entry(result, f"add_{name}_token") for name in ("bos", "eos", "sep")] == [False] * 3


def test_the_older_files_add_tokens_unless_the_settings_list_them(tmp_path):
    files = {"special_tokens_map.json": {"eos_token": {"content": "<end>"}}, "added_tokens.json": {"<end>": SIZE}}
    write(saved(tmp_path, tiny.byte_level()), files)
    assert entry(exported(tmp_path), "eos_token_id") == SIZE
    saved(tmp_path, tiny.byte_level(), added_tokens_decoder={str(SIZE): {"content": "<other>", "special": True}})
    result = exported(tmp_path)
    assert (entry(result, "eos_token_id"), entry(result, "tokens")[SIZE]) == (1, "<other>")


def test_tokens_past_the_rows_are_refused_unless_they_are_special_and_unused(tmp_path):
    content = tiny.with_added(tiny.byte_level(), "<image>", special=True)
    (warning,) = exported(saved(tmp_path, content), rows=SIZE).warnings
    assert "no row for the special '<image>'" in warning
    for settings in ({"chat_template": "<image>"}, {"eos_token": "<image>"}):
        with pytest.raises(ArgumentError, match=r"none for '<image>'.*resize_token_embeddings"):
            exported(saved(tmp_path, content, **settings), rows=SIZE)
    with pytest.raises(ArgumentError, match="has 300 rows"):
        exported(saved(tmp_path, tiny.byte_level()), rows=300)


def test_further_end_tokens_go_first_to_those_that_llama_cpp_would_miss(tmp_path):
    content = tiny.with_added(tiny.byte_level(), "<|im_end|>", "<a>", "<b>", "<c>", special=True)
    saved(tmp_path, content)

    def ends(*ids):
        result = exported(write(tmp_path, {"generation_config.json": {"eos_token_id": ids}}), eos_token_id=7)
        keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
        return [result.entries[key].load() if key in result.entries else None for key in keys], result.warnings

    assert ends(SIZE, 1) == ([1, SIZE, None], [])
    assert ends(SIZE + 1) == ([1, None, SIZE + 1], [])
    assert ends(SIZE, SIZE + 1, SIZE + 2) == ([1, SIZE + 1, SIZE + 2], [])
    assert "won't stop at '<c>'" in ends(SIZE + 1, SIZE + 2, SIZE + 3)[1][0]


def test_the_config_names_the_ends_if_the_tokenizer_does_not(tmp_path):
    write(tmp_path, {"tokenizer.json": tiny.byte_level()})
    result = exported(tmp_path, model_type="gpt2", bos_token_id=0, eos_token_id=[50256, 1])
    assert (entry(result, "bos_token_id"), entry(result, "eos_token_id")) == (0, 1)
    assert "no end-of-text token" in exported(tmp_path, model_type="gpt2").warnings[0]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, {"": "settings"}),
        ({"chat_template.json": {"chat_template": "processor"}}, {"": "settings"}),
        ({"chat_template.json": {"chat_template": "processor"}, "tokenizer_config.json": {}}, {"": "processor"}),
        ({"chat_template.jinja": "a\r\nb"}, {"": "a\nb"}),
        (
            {"chat_template.jinja": "own", "additional_chat_templates/tool use.jinja": "tools"},
            {"": "own", ".tool_use": "tools", "s": ["tool_use"]},
        ),
    ],
)
def test_where_chat_templates_come_from(tmp_path, files, expected):
    entries = exported(write(saved(tmp_path, tiny.byte_level(), chat_template="settings"), files)).entries
    key = "tokenizer.chat_template"
    assert {name.removeprefix(key): value.load() for name, value in entries.items() if key in name} == expected


def test_an_adapters_tokenizer_replaces_the_models_but_not_its_ends(tmp_path):
    model = saved(tmp_path / "model", tiny.byte_level(), chat_template="old")
    write(model, {"chat_template.jinja": "old", "generation_config.json": {"eos_token_id": 1}})
    adapter = saved(tmp_path / "adapter", tiny.with_added(tiny.byte_level(), "<end>", special=True), eos_token="<end>")
    result = exported(adapter, model)
    assert (entry(result, "eos_token_id"), entry(result, "eom_token_id")) == (SIZE, 1)
    assert "tokenizer.chat_template" not in result.entries


@pytest.mark.parametrize(
    ("make", "settings", "words"),
    [
        (lambda: tiny.with_added(tiny.byte_level(), "<a>", lstrip=True), {}, "lstrip and rstrip flags of '<a>'"),
        (lambda: tiny.with_added(tiny.byte_level(), "ab", single_word=True), {}, "'ab' inside a word"),
        (lambda: tiny.byte_level(ignore_merges=True), {}, "ignore_merges off"),
        (lambda: tiny.with_added(tiny.sentencepiece(), "<a>", normalized=True), {}, "normalized tokens '<a>'"),
        (lambda: with_model(tiny.sentencepiece(), merges=[]), {}, "no merge makes"),
        (lambda: tiny.with_added(tiny.wordpiece(), "zebra", normalized=True), {}, "in any case"),
        (tiny.byte_level, {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}, "disagree on add_bos"),
        (tiny.byte_level, {"added_tokens_decoder": {"5": {"content": "<a>"}}}, "state for '<a>' don't fit"),
    ],
)
def test_a_known_difference_is_a_warning(tmp_path, make, settings, words):
    (warning,) = exported(saved(tmp_path, make(), **settings)).warnings
    assert words in warning


def without_a_byte():
    content = tiny.sentencepiece()
    content["model"]["vocab"]["<none>"] = content["model"]["vocab"].pop("<0xE4>")
    return content


@pytest.mark.parametrize(
    ("make", "settings", "words"),
    [
        (lambda: tiny.byte_level(split(r"\w+"), byte_level_step(False)), {}, r"pre-tokenizer .*\\w\+"),
        (lambda: tiny.byte_level(byte_level_step(False)), {}, "pre-tokenizer"),
        (lambda: tiny.byte_level(byte_level_step(True), {"type": "Digits"}), {}, "pre-tokenizer .*Digits"),
        (lambda: tiny.byte_level(split(r"\p{N}", "Removed"), byte_level_step(True)), {}, "pre-tokenizer"),
        (lambda: tiny.byte_level(byte_level_step(True) | {"add_prefix_space": True}), {}, "add_prefix_space"),
        (tiny.byte_level, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, "add_prefix_space"),
        (lambda: tiny.byte_level() | {"normalizer": {"type": "NFKC"}}, {}, "normalizer .*NFKC"),
        (lambda: with_model(tiny.byte_level(), end_of_word_suffix="</w>"), {}, "end_of_word_suffix"),
        (lambda: with_model(tiny.byte_level(), type="Unigram", vocab=[["a", 0.0]]), {}, "Unigram"),
        (lambda: tiny.framed(tiny.byte_level(), "<s> <s> $A"), {}, "more than one token"),
        (lambda: with_model(tiny.sentencepiece(), byte_fallback=False), {}, "falls back to bytes"),
        (lambda: tiny.sentencepiece({"type": "Lowercase"}, tiny.metaspace("first")), {}, "Lowercase"),
        (lambda: tiny.sentencepiece(None, tiny.metaspace("first", split=True)), {}, "Metaspace"),
        (without_a_byte, {}, "<0xE4> is missing"),
        (tiny.wordpiece, {"do_lower_case": False}, "keeps capitals"),
        (tiny.wordpiece, {"strip_accents": False}, "keeps accents"),
        (lambda: tiny.wordpiece() | {"pre_tokenizer": {"type": "Whitespace"}}, {}, "Whitespace"),
    ],
)
def test_what_llama_cpp_lacks_is_refused_by_name(tmp_path, make, settings, words):
    with pytest.raises(ArgumentError, match=words):
        exported(saved(tmp_path, make(), **settings))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model_type": "unigram"}, "Unigram"),
        ({"normalization_rule_name": "nmt_nfkc"}, "nmt_nfkc"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"byte_fallback": False}, "a token for each byte"),
    ],
)
def test_a_sentencepiece_model_of_another_kind_is_refused(tmp_path, options, words):
    with pytest.raises(ArgumentError, match=words):
        exported(write(tmp_path, {"tokenizer.model": tiny.sentencepiece_model(**options)}))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"tokenizer_config.json": {}}, "has none. Copy tokenizer.json"),
        ({"tekken.json": {}}, "only tekken.json"),
        ({"tokenizer.model": "IQ== 0\nIg== 1\n"}, "tiktoken"),
        ({"vocab.json": {"a": 0}, "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}}, "needs merges.txt"),
        ({"vocab.txt": "a", "tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"}}, "BertJapanese"),
    ],
)
def test_missing_files_are_named(tmp_path, files, words):
    with pytest.raises(ArgumentError, match=words):
        exported(write(tmp_path, files))


def test_too_few_merges_are_a_warning(tmp_path):
    write(tmp_path, {"vocab.json": tiny.byte_level()["model"]["vocab"], "merges.txt": ""})
    (warning,) = exported(tmp_path, model_type="gpt2", eos_token_id=1).warnings
    assert "may be cut short" in warning


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", lambda: json.dumps(tiny.byte_level())[:5000]),
        ("tokenizer.json", lambda: "version https://git-lfs.github.com/spec/v1"),
        ("tokenizer.json", lambda: with_model(tiny.byte_level(), vocab={"a": 0, "b": 0})),
        ("tokenizer.json", lambda: with_model(tiny.byte_level(), vocab={"a": -1})),
        ("tokenizer.json", lambda: with_model(tiny.byte_level(), merges=[["not", "known"]])),
        ("tokenizer.json", lambda: with_model(tiny.byte_level(), merges=["a b c"])),
        ("tokenizer.json", lambda: json.dumps(tiny.byte_level()).replace('"vocab": {', '"vocab": {"\\ud800": 1250,')),
        ("tokenizer_config.json", list),
        ("tokenizer_config.json", lambda: {"eos_token": 5}),
        ("tokenizer_config.json", lambda: {"chat_template": [{"name": "default"}]}),
        ("tokenizer_config.json", lambda: {"added_tokens_decoder": {"x": {"content": "a"}}}),
        ("added_tokens.json", lambda: {"a": "1"}),
        ("special_tokens_map.json", lambda: {"additional_special_tokens": "a"}),
        ("generation_config.json", lambda: {"eos_token_id": ["2"]}),
        ("chat_template.jinja", lambda: b"\xff"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    write(saved(tmp_path, tiny.byte_level()), {name: content()})
    with pytest.raises(FormatError, match=name):
        exported(tmp_path)


def places_in(content):
    for key in content if isinstance(content, dict) else range(len(content)):
        yield content, key
        if isinstance(content[key], dict | list) and key not in ("vocab", "merges"):
            yield from places_in(content[key])


@pytest.mark.parametrize("make", [tiny.byte_level, tiny.sentencepiece, tiny.wordpiece])
def test_no_oddly_typed_value_gives_a_raw_exception(tmp_path, make):
    generator = random.Random(0)
    settings = {"eos_token": {"content": "</s>"}, "add_bos_token": True, "chat_template": "", "legacy": True}
    files = {"tokenizer.json": make(), "tokenizer_config.json": settings}
    for _ in range(100):
        content, key = generator.choice(list(places_in(files)))
        usual, content[key] = content[key], copy.copy(generator.choice([None, -1, 2**70, 0.5, "", "a", [], [1], {}]))
        with suppress(ArgumentError, FormatError):
            exported(write(tmp_path, {name: json.dumps(each) for name, each in files.items()}))
        content[key] = usual


def test_no_damage_to_a_sentencepiece_model_gives_a_raw_exception(tmp_path):
    generator, model = random.Random(0), tiny.sentencepiece_model()
    for _ in range(50):
        at = generator.randrange(len(model))
        with pytest.raises(FormatError, match=r"tokenizer\.model"):
            exported(write(tmp_path, {"tokenizer.model": model[:at]}))
        with suppress(ArgumentError, FormatError):
            exported(write(tmp_path, {"tokenizer.model": model[:at] + generator.randbytes(1) + model[at + 1 :]}))


@pytest.mark.parametrize("variable", ["HEADER_BYTES", "STEPS", "ENTRIES"])
def test_limits_hold(tmp_path, monkeypatch, variable):
    saved(tmp_path, tiny.byte_level())
    monkeypatch.setenv(f"TENSORSMITH_MAX_{variable}", "1000")
    with pytest.raises(LimitError, match=variable):
        exported(tmp_path)


def test_the_layout_of_the_json_makes_no_difference(tmp_path):
    content = tiny.byte_level()
    tricky = {'"merges": [': SIZE, '"vocab": {': SIZE + 1, '\\"},': SIZE + 2}
    content["model"] = dict(reversed(content["model"].items())) | {"vocab": content["model"]["vocab"] | tricky}
    texts = [json.dumps(content, separators=(",", ":")), "\ufeff" + json.dumps(content, indent=1).replace("\n", "\r\n")]
    results = [exported(write(tmp_path, {"tokenizer.json": text})) for text in texts]
    for result in results:
        assert entry(result, "tokens")[: SIZE + 3] == list(content["model"]["vocab"])
        assert entry(result, "merges") == [" ".join(pair) for pair in content["model"]["merges"]]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": None}, "the file has none"),
        ({"model": "rwkv"}, "'rwkv'"),
        ({"pre": "chameleon"}, "'chameleon'"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"merges": None}, "lacks tokenizer.ggml.merges"),
        ({"tokens": "[1,300 values]"}, "lacks tokenizer.ggml.tokens"),
        ({"tokens": Value.of("int32", [1])}, "not of the type"),
        ({"token_type": Value.of("int32", [1])}, "fewer entries"),
    ],
)
def test_a_tokenizer_that_cannot_be_restored_is_a_warning(tmp_path, changes, words):
    entries = exported(saved(tmp_path, tiny.byte_level())).entries
    entries |= {f"tokenizer.ggml.{name}": value for name, value in changes.items()}
    files, (warning,) = from_gguf({key: value for key, value in entries.items() if value is not None})
    assert not files
    assert words in warning


def test_no_long_entry_is_read_until_a_file_is_made(tmp_path, monkeypatch):
    entries = exported(saved(tmp_path, tiny.byte_level(), chat_template="a")).entries
    monkeypatch.delattr(Value, "elements")
    monkeypatch.delattr(Value, "load")
    assert list(from_gguf(entries).files) == ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


def test_a_templates_name_cannot_lead_out_of_the_folder(tmp_path):
    entries = exported(saved(tmp_path, tiny.byte_level())).entries | {"tokenizer.chat_template.../../a": "text"}
    assert "additional_chat_templates/______a.jinja" in from_gguf(entries).files
