"""What a consumer needs besides the model's weights goes with them, and other commands say that they don't read it."""

import json
import shutil

import pytest
import torch
from library_models import (
    causal_model,
    config_of,
    convert,
    embeddings,
    files_in,
    load_causal_model,
    logits,
    save,
    save_causal_model,
    save_sentence_model,
    with_lora,
)

import tensorsmith as ts

pytestmark = pytest.mark.consumer


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    return save_sentence_model(tmp_path_factory.mktemp("sentences") / "model")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_causal_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def copy(base, tmp_path):
    return shutil.copytree(base, tmp_path / "in")


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 0), ("bf16", 0.03)])
def test_a_sentence_model_keeps_its_modules(sentences, tmp_path, dtype, tolerance):
    result = convert(sentences, tmp_path, dtype=dtype)
    assert (result.warnings, result.left_out) == ((), ())
    assert {"1_Pooling/config.json", "2_Dense/model.safetensors"} <= set(result.copied)
    torch.testing.assert_close(embeddings(tmp_path), embeddings(sentences), atol=tolerance, rtol=0)


def test_weights_that_are_not_read_are_named(sentences, cli, tmp_path):
    (note,) = ts.inspect(sentences)["left_out"]
    assert "'2_Dense/model.safetensors'" in note
    assert ts.diff(sentences, sentences).left_out == (f"A: {note}", f"B: {note}")
    assert note in cli("diff", sentences, sentences).out
    assert ts.convert(sentences, tmp_path / "one.safetensors").left_out == (note,)
    with ts.open(sentences) as model:
        assert save(model, tmp_path / "a").left_out == ()
        assert save(model, tmp_path / "b", like=sentences).left_out == ()


def test_a_later_source_s_further_weights_are_not_copied(base, sentences, tmp_path):
    assert "2_Dense" in convert([base, sentences], tmp_path).left_out[0]
    assert not (tmp_path / "2_Dense").exists()


def test_a_damaged_manifest_does_not_keep_a_model_from_being_read(copy):
    (copy / "modules.json").write_text("[{")
    assert ts.inspect(copy)["tensors"]


def test_an_adapter_beside_a_model(copy, tmp_path):
    assert ts.inspect(copy)["left_out"] == []
    (tuned := with_lora(causal_model())).save_pretrained(copy)
    assert "'adapter_model.safetensors'" in ts.inspect(copy)["left_out"][0]
    result = convert(copy, tmp_path / "out", max_shard_size="50KB")
    assert (result.warnings, result.left_out) == ((), ())
    assert torch.equal(logits(load_causal_model(tmp_path / "out")), logits(tuned))


@pytest.mark.parametrize("is_safetensors", [True, False])
def test_an_adapter_is_never_sharded(tmp_path, is_safetensors):
    peft = pytest.importorskip("peft")
    (tuned := with_lora(causal_model())).save_pretrained(tmp_path / "in", safe_serialization=is_safetensors)
    assert ts.inspect(tmp_path / "in")["left_out"] == []
    assert convert(tmp_path / "in", tmp_path / "out", max_shard_size="1KB").warnings == ()
    assert torch.equal(logits(peft.PeftModel.from_pretrained(causal_model(), tmp_path / "out")), logits(tuned))


@pytest.mark.parametrize("name", ["mine.safetensors", "model.fp16.safetensors"])
def test_weights_that_the_config_names(base, copy, tmp_path, name):
    (copy / "model.safetensors").rename(copy / name)
    ts.save({"outdated": [1.0]}, copy / "model.safetensors")
    (copy / "config.json").write_text(json.dumps(config_of(copy) | {"transformers_weights": name}))
    assert convert(copy, tmp_path / "out", max_shard_size="50KB").warnings == ()
    assert torch.equal(logits(load_causal_model(tmp_path / "out")), logits(load_causal_model(base)))
    assert "'model.norm.weight'" in convert(copy, tmp_path / "cut", exclude="model.norm.*").warnings[0]


def test_a_head_is_copied_but_no_other_model_or_state_of_training(base, copy, tmp_path):
    for name in ("head.pt", "optimizer.pt", "pytorch_model.bin", "model_1.bin"):
        torch.save({"w": torch.ones(2)}, copy / name)
    shutil.copytree(base, copy / "checkpoint-5")
    result = convert(copy, tmp_path / "out")
    assert files_in(tmp_path / "out") == sorted([*files_in(base), "head.pt"])
    assert "head.pt" not in str(result.left_out)
    assert "head.pt" in str(ts.inspect(copy)["left_out"])


def test_a_sentence_model_whose_encoder_is_in_a_subfolder(sentences, tmp_path):
    source = shutil.copytree(sentences, tmp_path / "in")
    (source / "0_Transformer").mkdir()
    for pattern in ("config.json", "model.safetensors", "tokenizer*", "sentence_bert_config.json"):
        for file in source.glob(pattern):
            file.rename(source / "0_Transformer" / file.name)
    modules = config_of(source, "modules.json")
    modules[0]["path"] = "0_Transformer"
    (source / "modules.json").write_text(json.dumps(modules))
    convert(source, tmp_path / "out", max_shard_size=100)
    assert torch.equal(embeddings(tmp_path / "out"), embeddings(sentences))
