"""A vocabulary as large as Gemma 3's, in both directions."""

import json
from itertools import count, islice, product

import pytest
import tiny_tokenizers as tiny
from exported_models import built

TOKENS, MERGES = 262_144, 520_000


def large_tokenizer(is_byte_level):
    """Its letters take two bytes each in UTF-8, and in Python too."""
    letters = "ĀāĂăĄą"
    words = ("".join(word) for length in count(1) for word in product(letters, repeat=length))
    tokens = list(islice(words, TOKENS - 259))
    merges = [(word[:cut], word[cut:]) for word in tokens[len(letters) :] for cut in {1, len(word) - 1}]
    ids = {token: id for id, token in enumerate(["<unk>", "<s>", "</s>", *tiny.BYTES, *tokens])}
    content = {"model": {"type": "BPE", "byte_fallback": not is_byte_level, "vocab": ids, "merges": merges[:MERGES]}}
    return content | ({"pre_tokenizer": tiny.byte_level_step(True)} if is_byte_level else {"normalizer": tiny.ESCAPE})


@pytest.mark.parametrize("is_byte_level", [True, False], ids=["byte-level", "sentencepiece"])
def test_both_directions_stay_under_150_mib(tmp_path, peak_mebibytes, is_byte_level):
    built("llama-tied", vocab_size=TOKENS).bfloat16().save_pretrained(tmp_path / "model")
    tiny.saved(tmp_path / "model", large_tokenizer(is_byte_level))
    assert (tmp_path / "model/tokenizer.json").stat().st_size > 30_000_000
    assert peak_mebibytes("convert", "model", "out.gguf", "--target", "llama.cpp") < 150
    assert peak_mebibytes("convert", "out.gguf", "back/", "--target", "transformers") < 150
    model = json.loads((tmp_path / "back/tokenizer.json").read_bytes())["model"]
    assert len(model["vocab"]) == TOKENS
    assert len(model["merges"]) >= MERGES
