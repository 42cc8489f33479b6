"""Small tokenizers of each kind, and what llama.cpp and transformers make of them."""

import io
import json
import random
import struct
from functools import cache
from pathlib import Path

import pytest
from llama_cpp_programs import run

from tensorsmith.base.scope import Scope
from tensorsmith.formats.gguf.values import Value, string
from tensorsmith.models import vocabulary

tokenizers = pytest.importorskip("tokenizers")

AWKWARD = [
    "Hello world, it's the theatre. I'LL say they've 'done' it; WE'RE camelCase HTTPServer.",
    "runs  of   spaces      end  \n\nlines\r\n\tand tabs \n \n",
    "1 12 123 1234 1234567 3.14159 x2y  42 ½ ٣٤٥",
    "你好世界。こんにちは、カタカナ! привет мир",
    "🦙 emoji😀😀 café naïve Ångström",
    "if (a[i] != b->c) { return x_1 + y/2; }//\n#include <a.h> $5 ^_^ a|b ...",
    "a",
    "",
]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
CHAT = "{{ bos_token }}{% for m in messages %}<|user|>{{ m.content }}{{ eos_token }}{% endfor %}"


def corpus():
    """The awkward texts, and pieces of them in other orders."""
    generator, text = random.Random(0), " ".join(AWKWARD)
    starts = [[generator.randrange(len(text)) for _ in range(6)] for _ in range(150)]
    return [*AWKWARD * 20, *("".join(text[start : start + 8] for start in line) for line in starts)]


def _trained(pre_tokenizer, model, trainer):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(corpus(), trainer)
    return tokenizer.to_str()


@cache
def _byte_level():
    """It is trained without splitting, so its merges cross every boundary, and a wrong splitter shows."""
    unsplit = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": unsplit.alphabet(), "max_token_length": 6}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1200, show_progress=False, **options)
    return _trained(unsplit, tokenizers.models.BPE(), trainer)


def byte_level_step(use_regex):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def split(regex, behavior="Isolated"):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": behavior == "Removed"}


def byte_level(*steps, ignore_merges=False):
    """The content of tokenizer.json. Without steps it splits like GPT-2."""
    content = json.loads(_byte_level())
    content["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps} if steps else byte_level_step(True)
    content["decoder"] = byte_level_step(True)
    content["model"]["ignore_merges"] = ignore_merges
    return content


@cache
def sentencepiece_model(**options):
    """The content of tokenizer.model, with Llama 2's settings."""
    settings = {
        "model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "split_digits": True,
        "character_coverage": 0.98, "num_threads": 1, "minloglevel": 2, "hard_vocab_limit": False,
    }  # fmt: skip
    model, trainer = io.BytesIO(), pytest.importorskip("sentencepiece").SentencePieceTrainer
    trainer.train(sentence_iterator=iter(corpus()), model_writer=model, **settings | options)
    return model.getvalue()


ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
LEGACY = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, ESCAPE]}


def metaspace(scheme, split=False):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def sentencepiece(normalizer=LEGACY, pre_tokenizer=None):
    """The content of the tokenizer.json that transformers makes from `sentencepiece_model`."""
    generate_merges = pytest.importorskip("transformers.tokenization_utils_base").generate_merges
    processor = pytest.importorskip("sentencepiece").SentencePieceProcessor(model_proto=sentencepiece_model())
    ids = {processor.id_to_piece(id): id for id in range(len(processor))}
    merges = generate_merges(ids, {piece: processor.get_score(id) for piece, id in ids.items()})
    model = tokenizers.models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    content = json.loads(tokenizer.to_str()) | {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    return framed(content, "<s> $A")


def wordpiece():
    """The content of tokenizer.json. Its trainer isn't reproducible, so the pieces are chosen here."""
    normalizer = tokenizers.normalizers.BertNormalizer()
    words = normalizer.normalize_str(" ".join(AWKWARD[:4])).split()
    pieces = {word[start : start + size] for word in words for size in (1, 3) for start in range(len(word))}
    specials = ["[PAD]", "[unused0]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = [*specials, *(mark + piece for piece in sorted(pieces | {"#"}) for mark in ("", "##"))]
    model = tokenizers.models.WordPiece({token: id for id, token in enumerate(tokens)}, unk_token="[UNK]")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens([token for token in specials if token != "[unused0]"])
    return framed(json.loads(tokenizer.to_str()), "[CLS] $A [SEP]")


def framed(content, template):
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content))
    specials = [(token, tokenizer.token_to_id(token)) for token in template.split() if token != "$A"]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=specials)
    return json.loads(tokenizer.to_str())


def with_added(content, *tokens, **flags):
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(content))
    tokenizer.add_tokens([tokenizers.AddedToken(token, **{"normalized": False} | flags) for token in tokens])
    return json.loads(tokenizer.to_str())


def write(folder, files):
    """Bytes and text go as they are, and the rest as JSON."""
    for name, content in files.items():
        text = content if isinstance(content, str | bytes) else json.dumps(content, ensure_ascii=False, indent=2)
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(text.encode() if isinstance(text, str) else text)
    return Path(folder)


def saved(folder, content, **settings):
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    if content["model"]["type"] == "WordPiece":
        usual = {"tokenizer_class": "BertTokenizer"}
    return write(folder, {"tokenizer.json": content, "tokenizer_config.json": usual | settings})


def exported(*folders, rows=1300, model_type="llama", **config):
    with Scope() as scope:
        return vocabulary.to_gguf([Path(each) for each in folders], scope, {"model_type": model_type, **config}, rows)


def entry(result, name):
    return result.entries[f"tokenizer.ggml.{name}"].load()


def as_gguf(entries, path):
    """A file with only a vocabulary, which is enough for llama-tokenize."""
    entries = {"general.architecture": Value.of("string", "llama"), **entries}
    header = b"GGUF" + struct.pack("<IQQ", 3, 0, len(entries))
    header += b"".join(string(key.encode()) + value.encoded() for key, value in entries.items())
    Path(path).write_bytes(header + bytes(-len(header) % 32))
    return Path(path)


def ids_in_llama_cpp(path, text):
    prompt = write(path.parent, {"prompt.txt": text}) / "prompt.txt"
    return json.loads(run("llama-tokenize", "--model", path, "--file", prompt, "--ids", "--no-escape", "--log-disable"))


def loaded(folder, model_type="llama"):
    write(folder, {"config.json": {"model_type": model_type}})
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)


def restored(metadata, folder):
    return write(folder, {name: make() for name, make in vocabulary.from_gguf(metadata).files.items()})
