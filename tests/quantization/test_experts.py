"""A mixture's experts, whose layout differs between a plain model and a quantised one."""

import json
import re

import pytest
import torch
from library_models import config_of, convert
from safetensors.torch import save_file
from tiny_models import TOLERANCES, error_of, saved

import tensorsmith as ts

pytestmark = pytest.mark.consumer
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256}  # more than one block


def is_ignored(folder, module):
    """As vLLM and compressed-tensors read the list."""
    entries = config_of(folder)["quantization_config"]["ignore"]
    return any(re.match(entry[3:], module) if entry.startswith("re:") else entry == module for entry in entries)


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3", "llama4"])
def test_fused_experts_are_split(tmp_path, name):
    original = saved(name, tmp_path / "source", is_fused=True)
    result = convert(tmp_path / "source", tmp_path / "out", quantize="w8a16")
    assert (sum(".experts.1." in key for key in result.relative_errors), result.warnings) == (3, ())
    assert error_of(tmp_path / "out", original) < TOLERANCES["w8a16"]


@pytest.mark.parametrize("scheme", ["fp8", "w4a16", "mxfp4"])
def test_the_schemes_that_hold_experts(tmp_path, scheme):
    original = saved("qwen3-moe", tmp_path / "source", **WIDE)
    convert(tmp_path / "source", tmp_path / "out", quantize=scheme)
    assert error_of(tmp_path / "out", original) < TOLERANCES[scheme]
    assert is_ignored(tmp_path / "out", "model.layers.0.mlp.gate")
    assert not is_ignored(tmp_path / "out", "model.layers.0.mlp.experts.0.gate_proj")


@pytest.mark.parametrize("scheme", ["fp8_block", "w8a8", "nvfp4"])
def test_in_the_other_schemes_only_the_experts_of_llama4_load(tmp_path, scheme):
    saved("qwen3-moe", tmp_path / "qwen")
    (warning,) = convert(tmp_path / "qwen", tmp_path / "for-vllm", quantize=scheme).warnings
    assert re.search("quantised experts.*--quantize fp8 or w8a16 or w4a16 or mxfp4", warning)
    original = saved("llama4-text", tmp_path / "llama4")
    convert(tmp_path / "llama4", tmp_path / "out", quantize=scheme)
    assert error_of(tmp_path / "out", original) < TOLERANCES[scheme]


def test_keeping_one_expert_keeps_those_of_its_layer(tmp_path):
    original = saved("mixtral", tmp_path / "source", num_hidden_layers=2)
    kept = "*.0.block_sparse_moe.experts.1.w2.weight"
    (warning,) = convert(tmp_path / "source", tmp_path / "for-vllm", quantize="w4a16", keep_dtype=kept).warnings
    assert re.search(r"kept experts.*use --quantize fp8\.$", warning)
    result = convert(tmp_path / "source", tmp_path / "out", quantize="fp8", keep_dtype=kept)
    assert {key.split(".")[2] for key in result.relative_errors if ".experts." in key} == {"1"}
    asked_by_vllm = [f"model.layers.{layer}.block_sparse_moe.experts.0.gate_proj" for layer in (0, 1)]
    assert [is_ignored(tmp_path / "out", module) for module in asked_by_vllm] == [True, False]
    assert error_of(tmp_path / "out", original) < TOLERANCES["fp8"]


@pytest.mark.parametrize("name", ["qwen3-moe", "llama4"])
def test_keeping_one_fused_tensor_keeps_both(tmp_path, name):
    original = saved(name, tmp_path / "source", is_fused=True)
    result = convert(tmp_path / "source", tmp_path / "out", quantize="w8a16", keep_dtype="*.experts.down_proj")
    assert not any(".experts." in key for key in result.relative_errors)
    assert error_of(tmp_path / "out", original) < TOLERANCES["w8a16"]


@pytest.mark.parametrize("name", ["gpt-oss", "mixtral"])
def test_an_unknown_layout_is_refused_and_the_advice_works(tmp_path, name):
    original = saved(name, tmp_path / "source", is_fused=True)
    with pytest.raises(ts.TensorsmithError, match="in one tensor") as caught:
        convert(tmp_path / "source", tmp_path / "out", quantize="w8a16")
    globs = re.findall("--keep-dtype '(.*?)'", str(caught.value))
    convert(tmp_path / "source", tmp_path / "out", quantize="w8a16", keep_dtype=globs)
    assert error_of(tmp_path / "out", original) < TOLERANCES["w8a16"]


@pytest.mark.parametrize("name", ["llama4", "llama4-text", "qwen3-moe"])
def test_a_decoded_mixture_is_a_plain_model(tmp_path, name):
    original = saved(name, tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "int8", quantize="w8a16")
    assert convert(tmp_path / "int8", tmp_path / "out", dequantize=True, dtype="bf16").warnings == ()
    assert "quantization_config" not in config_of(tmp_path / "out")
    assert error_of(tmp_path / "out", original) < TOLERANCES["w8a16"]


@pytest.mark.parametrize("kept", [[], ["*.experts.*"]], ids=["quantised", "kept"])
def test_llama4_from_one_scheme_to_another_and_to_none(tmp_path, kept):
    original = saved("llama4-text", tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "int8", quantize="w8a16")
    assert convert(tmp_path / "int8", tmp_path / "fp8", quantize="fp8", keep_dtype=kept).warnings == ()
    assert convert(tmp_path / "fp8", tmp_path / "plain", dequantize=True, dtype="bf16").warnings == ()
    assert max(error_of(tmp_path / folder, original) for folder in ("fp8", "plain")) < TOLERANCES["fp8"]


def test_a_decoded_gpt_oss_is_a_plain_model(tmp_path):
    """transformers' own decoder gives the weights that the random codes mean."""
    convert_moe_packed_tensors = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    original = saved("gpt-oss", tmp_path / "source")
    tensors = original.state_dict()
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        weight = tensors.pop(name)
        count, inputs, outputs = weight.shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
        weight.copy_(convert_moe_packed_tensors(blocks, scales))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, tmp_path / "source/model.safetensors", {"format": "pt"})
    config = config_of(tmp_path / "source") | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "source/config.json").write_text(json.dumps(config))
    assert convert(tmp_path / "source", tmp_path / "out", dequantize=True, dtype="bf16").warnings == ()
    assert error_of(tmp_path / "out", original) < 0.01  # the original's rotary frequencies are in bfloat16
