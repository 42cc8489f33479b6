"""Bare weights that are written into a folder which has a config already."""

import json
import re
import shutil

import pytest
import torch
from library_models import (
    causal_model,
    config_of,
    convert,
    edit,
    image,
    load_causal_model,
    logits,
    pipeline,
    save,
    save_causal_model,
    save_sentence_model,
    with_lora,
)

import tensorsmith as ts

pytestmark = pytest.mark.consumer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_causal_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def folder(base, tmp_path):
    return shutil.copytree(base, tmp_path / "folder")


def tuned(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.5)
    return model


def test_bare_weights_are_meant_for_the_settings_that_they_join(base, folder):
    assert convert(base / "model.safetensors", folder, force=True).warnings == ()


def test_bare_weights_under_a_config_that_disagrees_on_quantisation(base, tmp_path):
    quantized, plain = tmp_path / "quantized", shutil.copytree(base, tmp_path / "plain")
    convert(base, quantized, quantize="fp8", dtype="bf16")
    assert convert(quantized / "model.safetensors", quantized, force=True).warnings == ()
    (warning,) = convert(quantized / "model.safetensors", plain, force=True).warnings
    assert "config of plain weights, and these are quantised" in warning
    (warning,) = convert(base / "model.safetensors", quantized, force=True).warnings
    assert "config of quantised weights, and these are plain" in warning
    assert convert(base, quantized, force=True).warnings == ()
    assert torch.equal(logits(load_causal_model(quantized)), logits(causal_model()))


def test_a_config_that_is_quantised_in_one_of_its_parts(base, folder):
    (folder / "config.json").write_text(json.dumps({"text_config": {"quantization_config": {"quant_method": "fp8"}}}))
    (warning,) = convert(base / "model.safetensors", folder, force=True).warnings
    assert "config of quantised weights, and these are plain" in warning


@pytest.mark.parametrize("options", [{"quantize": "fp8"}, {"config": {"note": 1}}])
def test_bare_weights_never_replace_a_model_s_config(base, folder, options):
    with pytest.raises(ts.TensorsmithError, match="give that folder"):
        ts.convert(folder / "model.safetensors", folder, force=True, **options)
    assert config_of(folder) == config_of(base)
    assert convert(folder, folder, force=True, **options).warnings == ()
    assert config_of(folder).items() > config_of(base).items()


@pytest.mark.parametrize("part", ["unet", "2_Dense"])
def test_a_config_without_a_model_type_is_kept_too(tmp_path, part):
    if part == "unet":
        pipeline().save_pretrained(tmp_path / "model")
    else:
        save_sentence_model(tmp_path / "model")
    folder = tmp_path / "model" / part
    before, (weights,) = config_of(folder), folder.glob("*.safetensors")
    with pytest.raises(ts.TensorsmithError, match="by one that lacks"):
        ts.convert(weights, f"{folder}/", config={"note": 1}, force=True)
    assert config_of(folder) == before


def test_only_a_whole_config_replaces_one(base, folder):
    with pytest.raises(ts.TensorsmithError, match="by one that lacks"):
        convert(base / "model.safetensors", folder, config={"model_type": "llama", "eos_token_id": 2}, force=True)
    other = causal_model("gemma2")
    save(other.state_dict(), folder, config=other.config.to_diff_dict(), force=True)
    assert torch.equal(logits(load_causal_model(folder)), logits(other))


def test_a_config_may_lose_a_few_keys(tmp_path):
    for config in ({"width": 2, "epoch": 1, "warmup": True}, {"width": 2, "epoch": 2}):
        save({"w": torch.zeros(2)}, tmp_path, config=config, force=True)
        assert config_of(tmp_path) == config


def test_a_stub_replaces_that_of_an_earlier_run(base, tmp_path):
    for scheme in ("fp8", "w8a8"):
        convert(base / "model.safetensors", tmp_path, quantize=scheme, force=True)
    assert config_of(tmp_path)["quantization_config"]["format"] == "int-quantized"


def test_a_quantised_config_that_was_copied_there_first(base, tmp_path):
    convert(base, tmp_path, quantize="fp8")
    (tmp_path / "model.safetensors").unlink()
    (warning,) = convert(base / "model.safetensors", tmp_path).warnings
    key = re.search(r"Remove the key (\w+) from config.json", warning)[1]
    assert key in config_of(tmp_path)
    edit(tmp_path / "config.json", without=[key])
    assert torch.equal(logits(load_causal_model(tmp_path)), logits(causal_model()))


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_weights_of_another_scheme(tmp_path, scheme):
    base = save_causal_model(tmp_path / "base", intermediate_size=64)
    for name in ("fp8", scheme):
        convert(base, tmp_path / name, quantize=name)
    (warning,) = convert(tmp_path / scheme / "model.safetensors", tmp_path / "fp8", force=True).warnings
    assert "_proj.weight'" in warning


@pytest.mark.parametrize(
    "options", [{"exclude": "model.layers.3.*"}, {"rename": "^=_orig_mod."}, {"permute": "*up_proj.weight=1,0"}]
)
def test_weights_that_differ_from_those_that_they_replace(base, folder, options):
    (warning,) = convert(base / "model.safetensors", folder, force=True, **options).warnings
    assert "keeps the config of its old weights" in warning
    with pytest.raises((AssertionError, RuntimeError), match=r"_keys|mismatched"):
        load_causal_model(folder)


@pytest.mark.parametrize("old", ["tied", "with an optimizer", "without its shards", "damaged", "absent"])
def test_weights_that_fit_get_no_warning(tmp_path, old):
    model = causal_model(tie_word_embeddings=old == "tied")
    model.save_pretrained(tmp_path, max_shard_size="50KB" if old == "without its shards" else "1GB")
    if old == "with an optimizer":
        save(model.state_dict() | {"optimizer.state.0.exp_avg": torch.zeros(3)}, tmp_path, force=True)
    for path in tmp_path.glob("*.safetensors"):
        if old == "damaged":
            path.write_bytes(b"damaged")
        elif old in ("absent", "without its shards"):
            path.unlink()
    assert save(tuned(model).state_dict(), tmp_path, force=True).warnings == ()
    assert torch.equal(logits(load_causal_model(tmp_path)), logits(model))


@pytest.mark.parametrize("kind", ["t5", "bert"])
def test_the_tied_copies_of_a_state_dict_are_not_missed(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    loader = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForMaskedLM
    sizes = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = loader.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for name in ("source", "folder"):
        model.save_pretrained(tmp_path / name)
    assert save(model.state_dict(), tmp_path / "folder", force=True).warnings == ()
    assert convert(tmp_path / "source/model.safetensors", tmp_path / "folder", force=True).warnings == ()


@pytest.mark.parametrize(("right", "wrong"), [("plain", "w4a16"), ("w4a16", "plain")])
def test_undoing_a_mistake_gets_no_warning(tmp_path, right, wrong):
    convert(save_causal_model(tmp_path / "plain", intermediate_size=64), tmp_path / "w4a16", quantize="w4a16")
    folder = shutil.copytree(tmp_path / right, tmp_path / "folder")
    assert convert(tmp_path / wrong / "model.safetensors", folder, force=True).warnings
    assert convert(tmp_path / right / "model.safetensors", folder, force=True).warnings == ()


@pytest.mark.parametrize("way", ["renamed", "with its folder", "with its config"])
def test_the_name_that_diffusers_looks_for(tmp_path, way):
    model, unet = pipeline(), tmp_path / "old/unet"
    model.save_pretrained(tmp_path / "old")
    state = tuned(model.unet).state_dict()
    if way == "renamed":
        (warning,) = save(state, unet).warnings
        wanted, written = re.findall(r"'([\w.]+)'", warning)
        (unet / written).replace(unet / wanted)
    elif way == "with its config":
        assert save(state, unet, config=config_of(unet), force=True).warnings == ()
    else:
        (own := tmp_path / "own").mkdir()
        torch.save(state, own / "last.pt")
        shutil.copy(unet / "config.json", own)
        assert convert(own, unet, force=True).warnings == ()
        with pytest.raises(ts.TensorsmithError, match="diffusers doesn't load compressed-tensors"):
            convert(own, unet, quantize="fp8", force=True)
    model.save_pretrained(tmp_path / "new")
    assert torch.equal(image(tmp_path / "old"), image(tmp_path / "new"))


def test_the_top_of_a_pipeline(tmp_path):
    pipeline().save_pretrained(tmp_path)
    with ts.open(tmp_path) as model:
        (warning,) = save(dict(model), tmp_path).warnings
    assert "is a pipeline" in warning


@pytest.mark.parametrize("brings_config", [False, True])
def test_the_name_that_peft_looks_for(tmp_path, brings_config):
    peft = pytest.importorskip("peft")
    model, old, new = with_lora(causal_model()), tmp_path / "old", tmp_path / "new"
    model.save_pretrained(old)
    tuned(model).save_pretrained(new)
    weights = shutil.copytree(new, tmp_path / "own") / "last.safetensors"
    weights.with_name("adapter_model.safetensors").rename(weights)
    (warning,) = convert(weights.parent if brings_config else weights, old, force=True).warnings
    ts.convert(weights, re.search(r"Write the weights to (\S+) instead", warning)[1], force=True)
    assert torch.equal(*(logits(peft.PeftModel.from_pretrained(causal_model(), each)) for each in (old, new)))


def test_a_config_that_names_other_weights(folder):
    (folder / "model.safetensors").rename(folder / "w.safetensors")
    edit(folder / "config.json", transformers_weights="w.safetensors")
    model = tuned(causal_model())
    (warning,) = save(model.state_dict(), folder).warnings
    assert "Remove its key transformers_weights" in warning
    edit(folder / "config.json", without=["transformers_weights"])
    assert torch.equal(logits(load_causal_model(folder)), logits(model))


def test_an_adapter_beside_the_weights_that_are_replaced(base, folder):
    with_lora(causal_model()).save_pretrained(folder)
    assert convert(folder / "model.safetensors", folder, force=True).warnings == ()
    (warning,) = convert(base / "model.safetensors", folder, force=True).warnings
    assert "already has an adapter" in warning


def test_an_adapter_may_join_a_quantised_base(base, tmp_path):
    convert(base, tmp_path / "model", quantize="fp8")
    with_lora(causal_model()).save_pretrained(tmp_path / "adapter")
    for _ in range(2):
        assert convert(tmp_path / "adapter", tmp_path / "model", force=True).warnings == ()
