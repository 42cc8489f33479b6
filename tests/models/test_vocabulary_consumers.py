"""Tokenizers in GGUF and back, judged by the ids that llama.cpp and transformers give."""

import json

import pytest
import tiny_tokenizers as tiny
from tiny_tokenizers import AWKWARD, byte_level_step, entry, exported, ids_in_llama_cpp, loaded, restored, saved, split

from tensorsmith.formats.gguf.values import Value
from tensorsmith.models.vocabulary import from_gguf
from tensorsmith.models.vocabulary.splitters import SPLITTERS

pytestmark = pytest.mark.consumer
transformers = pytest.importorskip("transformers")

WHOLE = " ".join(AWKWARD)
TEXTS = [WHOLE, "  leading", "<s>a</s> b <s></s>\nc", ""]
BERT_TEXTS = [WHOLE.replace("カタカナ", ""), " [MASK] a[SEP]b ## [unused0]", ""]

# Each is spelled as the models' own files have it, and not taken from our table.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)"
    r"|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN35 = QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
SEED = LLAMA3.replace("{1,3}", "{1}").replace(r"]+[\r\n]*", "\r\n]+")
TIKTOKEN = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
GPT4O = TEKKEN.replace("M}]+|", f"M}}]+{ENDING}|").replace(r"M}]*|\p{N}", rf"M}}]*{ENDING}|\p{{N}}{{1,3}}")
DEEPSEEK_V3 = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
    " ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
DEEPSEEK_CODER = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"]
BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
KANJI_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
DIGITS, BYTES = {"type": "Digits", "individual_digits": True}, byte_level_step(False)
PRE_TOKENIZERS = [
    ("gpt-2", [byte_level_step(True)]),
    ("smollm", [DIGITS, byte_level_step(True)]),
    ("llama-bpe", [split(LLAMA3), BYTES]),
    ("dbrx", [split(LLAMA3, "Removed"), BYTES]),
    ("qwen2", [split(QWEN2), BYTES]),
    ("qwen2", [split(TIKTOKEN), BYTES]),
    ("qwen35", [split(QWEN35), BYTES]),
    ("seed-coder", [split(SEED), BYTES]),
    ("tekken", [split(TEKKEN), BYTES]),
    ("gpt-4o", [split(GPT4O, "Removed"), BYTES]),
    ("deepseek-coder", [*map(split, DEEPSEEK_CODER), DIGITS, BYTES]),
    ("deepseek-v3", [*map(split, (r"\p{N}{1,3}", KANJI_AND_KANA, DEEPSEEK_V3)), BYTES]),
    ("bloom", [split(BLOOM), BYTES]),
    ("viking", [split(BLOOM), DIGITS, BYTES]),
]


def assert_same_ids(folder, texts=TEXTS, *, model_type="llama", only_back=()):
    """In transformers, in llama.cpp, and in transformers again after the way back."""
    result = exported(folder, model_type=model_type)
    path = tiny.as_gguf(result.entries, folder.parent / "vocabulary.gguf")
    original, back = loaded(folder, model_type), loaded(restored(result.entries, folder.parent / "back"), model_type)
    for text in texts:
        assert ids_in_llama_cpp(path, text) == original(text).input_ids, text
    for text in (*texts, *only_back):
        assert back(text).input_ids == original(text).input_ids, text
    assert len(back) == len(original)
    return result


def test_every_splitter_is_tried():
    assert {name for name, _ in PRE_TOKENIZERS} == {splitter.name for splitter in SPLITTERS}


@pytest.mark.parametrize(("name", "steps"), PRE_TOKENIZERS, ids=[name for name, _ in PRE_TOKENIZERS])
def test_a_splitter_is_chosen_by_its_structure(tmp_path, name, steps):
    content = tiny.byte_level(*steps, ignore_merges=name in ("llama-bpe", "tekken"))
    result = assert_same_ids(saved(tmp_path / "model", content), [WHOLE + "<s> a</s>"])
    assert entry(result, "pre") == name
    assert len(result.warnings) == (name in ("tekken", "gpt-4o", "deepseek-coder", "deepseek-v3"))


def test_byte_level_with_added_tokens_and_a_frame(tmp_path):
    content = tiny.with_added(tiny.framed(tiny.byte_level(), "<s> $A </s>"), "<think>", "<|user|>", "é è", "   ")
    content["model"]["merges"] = [" ".join(pair) for pair in content["model"]["merges"]]
    result = assert_same_ids(saved(tmp_path / "model", content), [*TEXTS, "a<think> <|user|>é è       b"])
    assert not result.warnings


@pytest.mark.parametrize(("model_type", "name"), [("gpt2", "gpt-2"), ("qwen2", "qwen2")])
def test_only_vocab_json_and_merges_txt(tmp_path, model_type, name):
    model = tiny.byte_level()["model"]
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])
    added = {"<|endoftext|>": len(model["vocab"]), "<new>": len(model["vocab"]) + 1}
    files = {"vocab.json": model["vocab"], "merges.txt": merges, "added_tokens.json": added}
    folder = tiny.write(tmp_path / "model", files)
    result = assert_same_ids(folder, [WHOLE + "<new><|endoftext|>"], model_type=model_type, only_back=["cafe\u0301"])
    assert (entry(result, "pre"), entry(result, "eos_token_id")) == (name, added["<|endoftext|>"])


@pytest.mark.parametrize("normalizer", [tiny.LEGACY, tiny.ESCAPE], ids=["llama", "gemma"])
def test_sentencepiece_from_tokenizer_json(tmp_path, normalizer):
    content = tiny.with_added(tiny.sentencepiece(normalizer), "<tool>", "▁▁")
    result = assert_same_ids(saved(tmp_path / "model", content), [*TEXTS, "a <tool>b" + " " * 21 + "c"])
    assert not result.warnings


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_metaspace_differs_only_as_the_warning_says_and_comes_back_whole(tmp_path, scheme):
    folder = saved(tmp_path / "model", tiny.sentencepiece(None, tiny.metaspace(scheme)))
    (warning,) = assert_same_ids(folder, [WHOLE, ""], only_back=TEXTS).warnings
    assert "puts a space before text" in warning
    assert ("follows a special token" in warning) == (scheme == "first")


@pytest.mark.parametrize(("family", "model_type"), [("Llama", "llama"), ("Gemma", "gemma2")])
def test_sentencepiece_as_the_classes_of_transformers_save_it(tmp_path, family, model_type):
    model = tiny.sentencepiece()["model"]
    merges = list(map(tuple, model["merges"]))
    tokenizer = getattr(transformers, f"{family}Tokenizer")(model["vocab"], merges, add_bos_token=True)
    tokenizer.save_pretrained(tmp_path / "model")
    assert_same_ids(tmp_path / "model", [WHOLE, ""], model_type=model_type, only_back=TEXTS)


def test_only_tokenizer_model(tmp_path):
    model = tiny.sentencepiece_model(user_defined_symbols=f"<tool>,<{'long' * 40}>", control_symbols="<c>")
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
    folder = tiny.write(tmp_path / "model", {"tokenizer.model": model, "tokenizer_config.json": settings})
    result = assert_same_ids(folder, [WHOLE, "  leading", "<s>a<c> b", ""], model_type="mistral")
    processor = pytest.importorskip("sentencepiece").SentencePieceProcessor(model_proto=model)
    ids = range(len(processor))
    assert entry(result, "tokens")[: len(ids)] == [processor.id_to_piece(id) for id in ids]
    assert entry(result, "scores")[: len(ids)] == [processor.get_score(id) for id in ids]
    assert ids_in_llama_cpp(tmp_path / "vocabulary.gguf", WHOLE) == processor.encode(WHOLE, add_bos=True)


def phi3_tokenizer():
    content = tiny.with_added(tiny.sentencepiece(), "<|endoftext|>", special=True)
    return tiny.with_added(content, "</s>", "<|user|>", "<|end|>", special=True, rstrip=True)


@pytest.mark.parametrize("model_type", ["phi3", "mistral"])
def test_tokens_that_swallow_spaces_get_the_name_that_makes_llama_cpp_do_so(tmp_path, model_type):
    texts = ["<s> <|user|>\n hi<|end|>\n<|endoftext|> a</s> b"]
    result = assert_same_ids(saved(tmp_path / "model", phi3_tokenizer()), texts, model_type=model_type)
    assert not result.warnings


def test_a_phi3_model_with_another_tokenizer_loads(tmp_path):
    assert_same_ids(saved(tmp_path / "model", tiny.byte_level()), ["<s> a</s>\n b"], model_type="phi3")


@pytest.mark.parametrize("file", ["tokenizer.json", "vocab.txt"])
def test_wordpiece(tmp_path, file):
    content = tiny.wordpiece()
    text = "".join(f"{token}\n" for token in content["model"]["vocab"])
    folder = tiny.write(tmp_path / "model", {file: text if file == "vocab.txt" else content})
    assert not assert_same_ids(folder, BERT_TEXTS, model_type="bert").warnings


def test_an_added_word_may_be_spelled_like_a_continuation(tmp_path):
    folder = saved(tmp_path / "model", tiny.with_added(tiny.wordpiece(), "zebra", "the"))
    result = exported(folder, model_type="bert")
    path, text = tiny.as_gguf(result.entries, tmp_path / "vocabulary.gguf"), "a zebra bathed"
    assert ids_in_llama_cpp(path, text) == loaded(folder, "bert")(text).input_ids


def test_llama_cpp_lower_cases_whatever_the_vocabulary_has(tmp_path):
    """Which is why a cased BERT is refused."""
    entries = exported(saved(tmp_path / "model", tiny.wordpiece()), model_type="bert").entries
    tokens = entries["tokenizer.ggml.tokens"].load()
    cased = {"tokenizer.ggml.tokens": Value.of("string", [*tokens[:-1], "▁A"])}
    assert ids_in_llama_cpp(tiny.as_gguf(entries | cased, tmp_path / "cased.gguf"), "A")[1] == tokens.index("▁a")


def test_chat_prompts_come_back(tmp_path):
    templates = [{"name": "default", "template": tiny.CHAT}, {"name": "tool_use", "template": "{{ eos_token }}é"}]
    folder = saved(tmp_path / "model", tiny.byte_level(), chat_template=templates)
    original, back = loaded(folder), loaded(restored(exported(folder).entries, tmp_path / "back"))
    chat = [{"role": "user", "content": "Hello"}]
    for name in ("default", "tool_use"):
        assert back.apply_chat_template(chat, chat_template=name) == original.apply_chat_template(
            chat, chat_template=name
        )


@pytest.mark.parametrize(
    ("make", "model_type"), [(tiny.byte_level, "llama"), (phi3_tokenizer, "phi3"), (tiny.wordpiece, "bert")]
)
def test_another_converters_entries_come_back_also_as_text(tmp_path, make, model_type):
    folder = saved(tmp_path / "model", make())
    entries = exported(folder, model_type=model_type).entries
    del entries["tokenizer.tensorsmith.extras"]
    as_text = {key: json.dumps(value.load()) if value.length else str(value) for key, value in entries.items()}
    assert "GGUF holds neither" in from_gguf(as_text).warnings[0]
    original, back = loaded(folder, model_type), loaded(restored(as_text, tmp_path / "back"), model_type)
    text = WHOLE + "<|user|> a</s>\n[MASK]"
    assert back(text).input_ids == original(text).input_ids


def test_another_converters_runs_of_spaces_are_merged_first(tmp_path):
    """As it writes Gemma's: user-defined, spelled plainly, and with a low score."""
    entries = exported(saved(tmp_path / "model", tiny.sentencepiece(tiny.ESCAPE))).entries
    del entries["tokenizer.tensorsmith.extras"]
    id = entries["tokenizer.ggml.tokens"].load().index("▁▁")
    for name, type_name, new in (("tokens", "string", "  "), ("token_type", "int32", 4), ("scores", "float32", -1000)):
        values = entries[f"tokenizer.ggml.{name}"].load()
        values[id] = new
        entries[f"tokenizer.ggml.{name}"] = Value.of(type_name, values)
    back, text = loaded(restored(entries, tmp_path / "back")), "it's  the  theatre"
    assert back(text).input_ids == ids_in_llama_cpp(tiny.as_gguf(entries, tmp_path / "theirs.gguf"), text)
    assert back(text).input_ids.count(id) == 2
