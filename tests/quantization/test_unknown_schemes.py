"""Schemes that we can't decode are kept from harm, and plain models are not taken for them."""

import numpy as np
import pytest
import quantized_files as files
from library_models import convert
from quantized_files import STEM, Packed

import tensorsmith as ts

BYTES, WORDS, FLOATS = np.ones((4, 8), np.uint8), np.ones((4, 8), np.int32), np.ones((4, 1), np.float32)
COMFY = {"_quantization_metadata": "{}"}


def dtypes(source):
    return {each["name"].removeprefix(STEM): each["dtype"] for each in ts.inspect(source)["tensors"]}


@pytest.mark.parametrize(
    ("name", "parts", "settings", "metadata"),
    [
        ("novel", {"stuff": WORDS, "gain": FLOATS}, {"quant_method": "novel"}, {}),
        ("HQQ", {"W_q": BYTES, "scale": FLOATS, "zero": FLOATS}, None, {}),
        ("AQLM", {"codes": BYTES, "codebooks": FLOATS, "scales": FLOATS}, None, {}),
        ("separate scales", {"weight": BYTES, "weight_scale": FLOATS}, None, {}),
        ("marlin", files.gptq().parts, {"quant_method": "gptq", "checkpoint_format": "marlin"}, {}),
        ("gemv", files.awq().parts, {"quant_method": "awq", "version": "gemv"}, {}),
        ("MLX", files.mlx().parts, None, {}),
        ("ComfyUI's NVFP4", files.nvfp4(is_modelopt=True).parts, None, COMFY),
        ("int8", {"weight": BYTES.astype(np.int8), "weight_scale": FLOATS}, None, COMFY),
    ],
)
def test_it_is_refused_by_name_and_never_cast(name, parts, settings, metadata, tmp_path):
    source = Packed(parts | {"bias": FLOATS}, None, settings, metadata).write(tmp_path / "in")
    with pytest.raises(ts.TensorsmithError, match=name) as refusal:
        convert(source, tmp_path / "out", dequantize=True)
    assert "--exclude" not in str(refusal.value)
    convert(source, tmp_path / "out", dtype="float64")
    assert dtypes(tmp_path / "out") == dtypes(source) | {"bias": "float64"}


def test_an_unknown_method_is_refused_even_without_codes(tmp_path):
    source = Packed({"weight": FLOATS}, None, {"quant_method": "novel"}).write(tmp_path / "in")
    with pytest.raises(ts.TensorsmithError, match="quantised with novel"):
        ts.open(source, dequantize=True)


def test_rotated_weights_are_refused(tmp_path):
    packed = files.packed_integers()
    packed.settings["transform_config"] = {"config_groups": {"R1": {}}}
    with pytest.raises(ts.TensorsmithError, match="rotated"):
        ts.open(packed.write(tmp_path / "in"), dequantize=True)


def test_comfys_tiled_scales_are_refused(tmp_path):
    parts = {"weight": files.float8(4, 256)[0], "weight_scale": BYTES}
    with pytest.raises(ts.TensorsmithError, match="MXFP8"):
        ts.open(Packed(parts, None, None, COMFY).write(tmp_path / "in"), dequantize=True)


@pytest.mark.parametrize(
    "parts",
    [
        {"weight": FLOATS, "weight_mask": BYTES, "scale": FLOATS},
        {"codebooks": FLOATS, "usage": WORDS},
        {"images": BYTES, "scale": FLOATS},
        {"sample_weights": WORDS, "scale": FLOATS},
        {"kernel": WORDS, "scale": FLOATS},
        {"histogram": WORDS, "absmax": FLOATS},
        {"relative_position_index": WORDS, "logit_scale": FLOATS},
        {"weight": FLOATS, "weight_scale": FLOATS},
        {"weight": files.float8(4, 8)[0], "bias": FLOATS},
    ],
    ids="+".join,
)
def test_a_plain_model_is_cast_without_a_word(parts, tmp_path):
    source = Packed(parts, None).write(tmp_path / "in")
    assert convert(source, tmp_path / "out", dtype="float16").warnings == ()
    expected = {name: "float16" if "float" in dtype else dtype for name, dtype in dtypes(source).items()}
    assert dtypes(tmp_path / "out") == expected


def test_a_quantised_model_may_have_integer_buffers(tmp_path):
    buffers = Packed({"attn.relative_position_index": WORDS, "attn.logit_scale": FLOATS}, None).tensors
    with ts.open(files.fp8_rows().write(tmp_path / "in", buffers), dequantize=True) as model:
        assert set(model) == {f"{STEM}weight", *buffers}
