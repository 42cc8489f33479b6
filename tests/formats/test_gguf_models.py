"""The conventions of the programs that load GGUF models, against the gguf package."""

import gguf
import numpy as np
import pytest
import safetensors.numpy
from gguf_files import fields, finish, tensor_types, write_model
from oracles import random_array, safetensors_metadata

import tensorsmith as ts

Q8_0 = gguf.GGMLQuantizationType.Q8_0
LLAMA = {"general.architecture": "llama"}
SHAPE_KEY = "comfy.gguf.orig_shape."


@pytest.mark.parametrize(("options", "cast"), [({"dtype": "bf16"}, "BF16"), ({"quantize": "q4_0"}, "Q4_0")])
def test_each_kind_of_tensor_gets_the_dtype_that_llama_cpp_s_converter_gives(tmp_path, options, cast):
    expected = {
        "blk.0.attn_q.weight": ((32, 32), cast),
        "blk.0.attn_q.weight.lora_a": ((4, 32), cast),
        "blk.0.ffn_up_exps.weight": ((2, 32, 32), cast),
        "blk.0.attn_k_b.weight": ((2, 32, 32), cast),
        "blk.0.shortconv.in_proj.weight": ((32, 32), cast),
        "rope_freqs.weight": ((32,), "F32"),
        "blk.0.attn_q_norm.weight": ((2, 32), "F32"),
        "blk.0.ffn_up_exps.bias": ((2, 32), "F32"),
        "blk.0.ffn_gate_inp.weight": ((2, 32), "F32"),
        "blk.0.shortconv.conv.weight": ((32, 3), "F32"),
        "blk.0.ssm_conv1d_q.weight": ((1, 32, 1, 4), "F32"),
        "blk.0.time_mix_first.weight": ((2, 32), "F32"),
        "blk.0.channel_mix_lerp_k.weight": ((1, 1, 32), "F32"),
        "v.position_embd.weight": ((4, 32), "F32"),
        "v.patch_embd.weight": ((4, 3, 32, 32), "F16"),
        "a.conv1d.1.weight": ((32, 32, 3), "F16"),
    }
    state = {name: random_array(shape, "float16") for name, (shape, _) in expected.items()}
    ts.save(state, tmp_path / "a.gguf", metadata=LLAMA, **options)
    assert tensor_types(tmp_path / "a.gguf") == {name: kind for name, (_, kind) in expected.items()}


@pytest.mark.parametrize(
    ("name", "metadata"), [("blk.0.attn_norm.weight", {}), ("norm.weight", {"general.architecture": "mine"})]
)
def test_a_mere_container_is_cast_whole(tmp_path, name, metadata):
    assert ts.save({name: random_array(4)}, tmp_path / "a.gguf", dtype="fp64", metadata=metadata).left_out == ()
    assert tensor_types(tmp_path / "a.gguf") == {name: "F64"}


def test_the_summary_says_what_stayed_float32(tmp_path, cli):
    source = write_model(tmp_path / "a.gguf", "llama")
    summary = cli("convert", source, "b.gguf", "--dtype", "fp16").out
    assert "the cast of 'output_norm.weight', " in summary
    assert "and 2 more, kept in float32 for llama.cpp" in summary
    ts.convert(source, tmp_path / "c.safetensors", dtype="fp16")
    assert safetensors.numpy.load_file(tmp_path / "c.safetensors")["output_norm.weight"].dtype == np.float16


@pytest.mark.parametrize("dtype", ["fp64", "float8_e4m3fn"])
def test_a_dtype_that_llama_cpp_cant_compute_with_is_refused(tmp_path, cli, dtype):
    source = write_model(tmp_path / "a.gguf", "llama")
    assert cli("convert", source, "b.gguf", "--dtype", dtype).is_error("llama.cpp can't compute", "fp16")


def test_the_file_type_follows_the_weights(tmp_path):
    def file_type(source, name, **options):
        ts.convert(tmp_path / source, tmp_path / name, force=True, **options)
        return fields(tmp_path / name).get("general.file_type", (None, None))[1]

    kinds = gguf.LlamaFileType
    write_model(tmp_path / "a.gguf", "gpt2")
    assert file_type("a.gguf", "b.gguf", dtype="fp16") == kinds.MOSTLY_F16
    assert file_type("a.gguf", "b.gguf", dtype="bf16") == kinds.MOSTLY_BF16
    assert file_type("a.gguf", "q.gguf", dtype="bf16", quantize="q4_0") == kinds.MOSTLY_Q4_0
    assert file_type("q.gguf", "b.gguf", dtype="fp16") == kinds.MOSTLY_Q4_0
    assert file_type("q.gguf", "b.gguf", dequantize=True) == kinds.ALL_F32
    assert file_type("a.gguf", "b.gguf", dtype="fp16", metadata={"general.file_type": 15}) == 15
    assert file_type("a.gguf", "b.gguf", dtype="fp16", drop_metadata="general.file_type") is None
    ts.convert(tmp_path / "q.gguf", tmp_path / "s.safetensors", dequantize=True)
    assert file_type("s.safetensors", "b.gguf") == kinds.ALL_F32


def as_comfyui_loads(path):
    """Each tensor's stored bytes, and its values in the shape that its key records."""
    entries, loaded = fields(path), {}
    for tensor in gguf.GGUFReader(path).tensors:
        types, shape = entries.pop(SHAPE_KEY + tensor.name, ("ARRAY INT32", tensor.shape[::-1].tolist()))
        assert types == "ARRAY INT32"
        loaded[tensor.name] = tensor.data.tobytes(), gguf.dequantize(tensor.data, tensor.tensor_type).reshape(shape)
    assert not [key for key in entries if key.startswith(SHAPE_KEY)]
    return loaded


def write_unet(path, recorded=(16, 32, 3, 3)):
    writer = gguf.GGUFWriter(path, "sdxl")
    writer.add_array(f"{SHAPE_KEY}unet.conv.weight", recorded)
    writer.add_tensor("unet.conv.weight", gguf.quantize(random_array((18, 256)), Q8_0), raw_dtype=Q8_0)
    writer.add_array(f"{SHAPE_KEY}unet.proj.weight", (8, 64, 1, 1))
    writer.add_tensor("unet.proj.weight", random_array((2, 256), "float16"))
    writer.add_tensor("unet.bias", random_array(16))
    finish(writer)
    return path


@pytest.mark.usefixtures("tiny_chunks")
def test_comfyui_s_recorded_shapes_are_the_tensors_shapes(tmp_path):
    source = write_unet(tmp_path / "a.gguf")
    expected = {name: values for name, (_, values) in as_comfyui_loads(source).items()}
    assert [entry["shape"] for entry in ts.inspect(source, stats=True)["tensors"]] == [
        [16, 32, 3, 3],
        [8, 64, 1, 1],
        [16],
    ]
    assert ts.diff(source, expected).equal
    conv = ts.open(source, dequantize=True)["unet.conv.weight"]
    np.testing.assert_array_equal(conv[3, 5:, 1].numpy(), expected["unet.conv.weight"][3, 5:, 1])
    ts.convert(source, tmp_path / "b.safetensors", dequantize=True)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "b.safetensors"), expected)
    assert safetensors_metadata(tmp_path / "b.safetensors") == {"general.architecture": "sdxl"}


@pytest.mark.usefixtures("tiny_chunks")
def test_comfyui_loads_a_copy_under_its_new_names(tmp_path):
    source, copy = write_unet(tmp_path / "a.gguf"), tmp_path / "b.gguf"
    before, prefix = as_comfyui_loads(source), "x" * 70
    ts.convert(source, copy, root="unet", rename=f"^={prefix}.", exclude="proj.*", verify=True)
    expected = {f"{prefix}.{name}": before[f"unet.{name}"] for name in ("conv.weight", "bias")}
    np.testing.assert_equal(as_comfyui_loads(copy), expected)
    with ts.open(source) as checkpoint:
        ts.save(dict(checkpoint), copy, metadata=checkpoint.metadata, force=True)
    np.testing.assert_equal(as_comfyui_loads(copy), before)


def test_a_model_like_comfyui_s_can_be_generated(tmp_path):
    ts.generate(tmp_path / "b.gguf", like=write_unet(tmp_path / "a.gguf"), fill="zeros")
    np.testing.assert_array_equal(
        as_comfyui_loads(tmp_path / "b.gguf")["unet.conv.weight"][1], np.zeros((16, 32, 3, 3))
    )


def test_comfyui_s_rows_are_kept_for_quantising_but_not_after_permuting(tmp_path):
    source, copy = write_unet(tmp_path / "a.gguf"), tmp_path / "b.gguf"
    _, proj = as_comfyui_loads(source)["unet.proj.weight"]
    ts.convert(source, copy, quantize="q8_0")
    blocks, values = as_comfyui_loads(copy)["unet.proj.weight"]
    assert (blocks, values.shape) == (gguf.quantize(proj.reshape(2, 256), Q8_0).tobytes(), proj.shape)
    ts.convert(source, copy, permute="*proj*=1,0,2,3", force=True)
    np.testing.assert_array_equal(as_comfyui_loads(copy)["unet.proj.weight"][1], proj.transpose(1, 0, 2, 3))


@pytest.mark.parametrize("recorded", [(16, 32, 3), (-16, -32, 3, 3), ("16", "288")])
def test_a_recorded_shape_that_doesnt_fit_is_refused(tmp_path, cli, recorded):
    source = write_unet(tmp_path / "a.gguf", recorded)
    assert cli("convert", source, "b.gguf").is_error(f"{SHAPE_KEY}unet.conv.weight", "--exclude")
    assert cli("convert", source, "b.gguf", "--exclude", "*conv*").status == 0


def test_a_diffusion_model_keeps_its_five_axes_and_its_lack_of_an_architecture(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "")
    writer.kv_data[0].clear()
    writer.add_tensor("patch_embedding.weight", random_array((4, 3, 1, 2, 2)))
    finish(writer)
    ts.convert(tmp_path / "a.gguf", tmp_path / "b.gguf")
    assert (tmp_path / "b.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()
