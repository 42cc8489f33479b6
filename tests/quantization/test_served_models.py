"""A quantised folder loads in transformers with logits near the original's, or else is refused."""

import re

import pytest
import torch
from library_models import config_of, convert, save
from tiny_models import ARCHITECTURES, TOLERANCES, built, error_of, saved

import tensorsmith as ts

pytestmark = pytest.mark.consumer
NOT_PACKED = ("t5", "mamba", "falcon", "nomic_bert")


@pytest.mark.parametrize("scheme", TOLERANCES)
def test_every_scheme(tmp_path, scheme):
    original = saved("llama", tmp_path / "source")
    assert convert(tmp_path / "source", tmp_path / "out", quantize=scheme).warnings == ()
    assert 0 < error_of(tmp_path / "out", original) < TOLERANCES[scheme]


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in ("gpt2", "gpt-oss")])
def test_every_architecture(tmp_path, name):
    original, scheme = saved(name, tmp_path / "source"), "w8a8" if name in NOT_PACKED else "w8a16"
    assert convert(tmp_path / "source", tmp_path / "out", quantize=scheme).warnings == ()
    assert 0 < error_of(tmp_path / "out", original) < TOLERANCES[scheme]


@pytest.mark.parametrize("name", NOT_PACKED)
def test_a_model_that_cannot_be_packed_gets_a_warning(tmp_path, name):
    saved(name, tmp_path / "source")
    warning, *_ = convert(tmp_path / "source", tmp_path / "out", quantize="w4a16").warnings
    assert re.search(f"load {name} in w4a16.* use --quantize fp8 or .*w8a8", warning)


def test_conv1d_layers_are_refused(tmp_path):
    saved("gpt2", tmp_path / "source")
    with pytest.raises(ts.TensorsmithError, match="gpt2 has Conv1D layers"):
        convert(tmp_path / "source", tmp_path / "out", quantize="fp8")


@pytest.mark.parametrize(("scheme", "dtype"), [("nvfp4", torch.float16), ("mxfp4", torch.float32)])
def test_4_bit_floats_need_bfloat16(tmp_path, scheme, dtype):
    original = saved("llama", tmp_path / "source", dtype=dtype)
    (warning,) = convert(tmp_path / "source", tmp_path / "for-vllm", quantize=scheme).warnings
    assert "Add --dtype bf16" in warning
    convert(tmp_path / "source", tmp_path / "out", quantize=scheme, dtype="bf16")
    assert error_of(tmp_path / "out", original) < TOLERANCES[scheme]


@pytest.mark.parametrize("name", ["llama", "mixtral", "llava", "qwen2.5-vl"])
def test_keeping_one_of_a_fused_layer_keeps_all(tmp_path, name):
    original = saved(name, tmp_path / "source")
    result = convert(tmp_path / "source", tmp_path / "out", quantize="w8a16", keep_dtype="*.k_proj.weight")
    assert not any(re.search(r"\.[qkv]_proj", key) for key in result.relative_errors)
    assert error_of(tmp_path / "out", original) < TOLERANCES["w8a16"]


def test_a_tower_is_ignored_under_the_name_that_another_library_gives_it(tmp_path):
    saved("llava", tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "out", quantize="fp8", rename={"^vision_tower": "visual"})
    patterns = [entry.removeprefix("re:") for entry in config_of(tmp_path / "out")["quantization_config"]["ignore"]]
    assert any(re.match(pattern, "model.vision_tower.layers.0.mlp.fc1") for pattern in patterns)


def test_saving_a_state_dict_like_its_folder(tmp_path):
    original = saved("llama-tied", tmp_path / "source")
    result = save(original.state_dict(), tmp_path / "out", like=tmp_path / "source", quantize="w8a16", dedupe=True)
    assert result.warnings == ()
    assert error_of(tmp_path / "out", original) < TOLERANCES["w8a16"]


def test_dropping_layers(tmp_path):
    saved("llama", tmp_path / "source", num_hidden_layers=2)
    options = {"quantize": "w8a16", "exclude": "*.layers.1.*"}
    (warning,) = convert(tmp_path / "source", tmp_path / "unmended", **options).warnings
    assert "--config num_hidden_layers=1" in warning
    assert convert(tmp_path / "source", tmp_path / "out", **options, config={"num_hidden_layers": 1}).warnings == ()
    shorter = built("llama")
    shorter.load_state_dict(built("llama", num_hidden_layers=2).state_dict(), strict=False)
    assert error_of(tmp_path / "out", shorter) < TOLERANCES["w8a16"]


def test_from_one_scheme_to_another(tmp_path):
    original = saved("llama", tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "int8", quantize="w8a16")
    assert convert(tmp_path / "int8", tmp_path / "out", quantize="fp8").warnings == ()
    assert error_of(tmp_path / "out", original) < TOLERANCES["fp8"]
