"""Our GGUF output, as llama.cpp runs it."""

import numpy as np
import pytest
from gguf_files import HEADS, HIDDEN, LAYERS, MODELS, TOKENS, fields, tensor_types, write_model
from llama_cpp_programs import error, evaluated, run

import tensorsmith as ts

pytestmark = pytest.mark.consumer


def logits(model):
    """Of the prompt's last token. An encoder has none, and gives the prompt's embedding."""
    is_encoder = "bert.block_count" in fields(model)
    return evaluated(model, "Hello there", *["--embedding"] * is_encoder)[1]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp(request.param) / "model.gguf", request.param)
    return path, logits(path)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"dtype": "fp16"}, 0.005), ({"dtype": "bf16"}, 0.05), ({"quantize": "q8_0", "dtype": "fp16"}, 0.15)],
    ids=["fp16", "bf16", "q8_0"],
)
def test_a_cast_model_gives_nearly_the_same_logits(tmp_path, model, options, tolerance):
    source, expected = model
    ts.convert(source, tmp_path / "ours.gguf", **options)
    assert 0 < error(logits(tmp_path / "ours.gguf"), expected) < tolerance


@pytest.mark.parametrize("blocks", ["q8_0", "q4_0"])
def test_quantising_gives_what_llama_quantize_does(tmp_path, model, blocks):
    ours, theirs = tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    ts.convert(model[0], ours, quantize=blocks)
    run("llama-quantize", "--pure", model[0], theirs, blocks, 1)
    assert tensor_types(ours) == tensor_types(theirs)
    assert fields(ours)["general.file_type"] == fields(theirs)["general.file_type"]
    assert error(logits(ours), logits(theirs)) < 0.001


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"quantize": "q8_0", "dtype": "fp16"}], ids=str)
def test_a_dequantised_model_can_be_cast_again(tmp_path, options):
    source, ours = tmp_path / "q5.gguf", tmp_path / "ours.gguf"
    run("llama-quantize", write_model(tmp_path / "f32.gguf", "experts"), source, "Q5_1", 1)
    ts.convert(source, ours, dequantize=True, **options)
    assert error(logits(ours), logits(source)) < 0.05


def test_new_keys_have_the_effect_that_the_gguf_package_s_have(tmp_path, cli):
    def customize(writer):
        writer.add_rope_freq_base(50.0)
        writer.add_rope_dimension_count(32)
        writer.add_head_count_kv([HEADS] * LAYERS)
        writer.add_add_bos_token(False)

    source, theirs = write_model(tmp_path / "a.gguf", "llama"), write_model(tmp_path / "b.gguf", "llama", customize)
    entries = [
        "llama.rope.freq_base=50",
        "llama.rope.dimension_count=32",
        f"llama.attention.head_count_kv={[HEADS] * LAYERS}",
        f"llama.feed_forward_length={[HIDDEN] * LAYERS}",
        "tokenizer.ggml.add_bos_token=False",
    ]
    assert cli("convert", source, "ours.gguf", *(f"--metadata={entry}" for entry in entries)).status == 0
    expected, before = logits(theirs), logits(source)
    assert error(before, expected) > 0.05
    np.testing.assert_array_equal(logits(tmp_path / "ours.gguf"), expected)
    ts.convert(theirs, tmp_path / "dropped.gguf", drop_metadata=["llama.rope.*", "*.add_bos_token"])
    np.testing.assert_array_equal(logits(tmp_path / "dropped.gguf"), before)


def test_a_model_comes_back_from_safetensors(tmp_path):
    source, middle, ours = write_model(tmp_path / "a.gguf", "gpt2"), tmp_path / "b.safetensors", tmp_path / "c.gguf"
    ts.convert(source, middle, dtype="fp16")
    token_types = np.array(fields(source)["tokenizer.ggml.token_type"][1])
    vocabulary = {"tokenizer.ggml.tokens": TOKENS, "tokenizer.ggml.token_type": token_types}
    ts.convert(middle, ours, dtype="fp16", metadata=vocabulary)
    assert error(logits(ours), logits(source)) < 0.005
