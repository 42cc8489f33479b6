import json

import numpy as np
import pytest
import quantized_files as files
import torch
from library_models import causal_model, config_of, convert, files_in, load_causal_model, logits
from quantized_files import SCHEMES, STEM

import tensorsmith as ts

WEIGHT = f"{STEM}weight"
each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def assert_decodes(source, packed):
    with ts.open(source, dequantize=True) as model:
        assert list(model) == [WEIGHT]
        assert not model.metadata
        np.testing.assert_array_equal(model[WEIGHT].numpy(), packed.values.astype(np.float32), strict=True)


def assert_refused(source, phrase):
    with pytest.raises(ts.TensorsmithError, match=phrase):
        convert(source, source.parent / "out", dequantize=True)
    assert not (source.parent / "out").exists()


VARIANTS = [
    *(files.gptq(bits, version, desc_act=True) for bits in (2, 3, 4, 8) for version in ("gptq", "gptq_v2")),
    *(files.gptq(bits, has_groups=False) for bits in (3, 4)),
    *(files.mlx(bits) for bits in (2, 3, 5, 6, 8)),
    files.mlx(6, is_override=True),
    *(files.packed_integers(bits, symmetric) for bits in (3, 4, 8) for symmetric in (False, True)),
    *(files.bnb_4bit(storage=storage) for storage in ("uint8", "int8", "float16", "float32")),
    *(files.bnb_4bit(shape, is_double=True) for shape in ((7, 9), (3, 5, 151))),
    files.quanto(2),
    *(make() for make in SCHEMES.values()),
]


@pytest.mark.parametrize("packed", VARIANTS)
def test_values(packed, tmp_path, instruction_set):
    assert_decodes(packed.write(tmp_path / "in"), packed)


@each_scheme
def test_a_conversion_in_small_chunks_gives_a_plain_model(scheme, tmp_path, tiny_chunks):
    packed = SCHEMES[scheme]()
    packed.write_shards(tmp_path / "in")
    assert convert(tmp_path / "in", tmp_path / "out", dequantize=True).warnings == ()
    assert "quantization_config" not in config_of(tmp_path / "out")
    with ts.open(tmp_path / "out") as model:
        assert list(model) == [WEIGHT]
        np.testing.assert_array_equal(model[WEIGHT].numpy(), packed.values)


@each_scheme
def test_views_of_a_decoded_weight(scheme, tmp_path, tiny_chunks):
    packed = SCHEMES[scheme]()
    with ts.open(packed.write(tmp_path / "in"), dequantize=True) as model:
        for view in (
            lambda w: w.T,
            lambda w: w[3:9, 5:71],
            lambda w: w[::-5, 1::7],
            lambda w: w.T[33],
            lambda w: w[:0],
        ):
            np.testing.assert_array_equal(view(model[WEIGHT]).numpy(), view(packed.values))


def test_nf4_whose_scales_are_decoded_once_for_all_its_chunks(tmp_path):
    packed = files.bnb_4bit((1100, 1024), is_double=True)
    convert(packed.write(tmp_path / "in"), tmp_path / "out", dequantize=True)
    np.testing.assert_array_equal(ts.load(tmp_path / "out")[WEIGHT], packed.values)


@pytest.mark.parametrize("scheme", ["awq", "bnb-nf4", "bnb-int8", "packed", "nvfp4", "modelopt", "mxfp4", "kohya"])
def test_a_pickle_without_a_config(scheme, tmp_path):
    packed = SCHEMES[scheme]()
    torch.save(packed.tensors, tmp_path / "in.pt")
    assert_decodes(tmp_path / "in.pt", packed)


@pytest.mark.parametrize("scheme", ["packed", "bnb-nf4", "gptq", "fp8"])
def test_shards_given_as_sources_are_marked_together(scheme, tmp_path):
    packed = SCHEMES[scheme]()
    shards = packed.write_shards(tmp_path / "in")
    for order in (shards, shards[::-1]):
        (entry,) = (each for each in ts.inspect(order)["tensors"] if "quantization" in each)
        assert entry["quantization"]["shape"] == list(packed.values.shape)


@pytest.mark.parametrize(
    ("packed", "name", "settings"),
    [
        (files.gptq(version="gptq_v2"), "quantize_config.json", {"bits": 4, "checkpoint_format": "gptq_v2"}),
        (files.awq(), "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        (files.nvfp4(is_modelopt=True), "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_settings_in_a_file_of_their_own(packed, name, settings, tmp_path):
    source = files.Packed(packed.parts, packed.values).write(tmp_path / "in")
    (source / name).write_text(json.dumps(settings))
    assert_decodes(source, packed)
    convert(source, tmp_path / "out", dequantize=True)
    assert name not in files_in(tmp_path / "out")


def test_gptq_without_settings_warns_of_its_guess(tmp_path):
    packed = files.gptq()
    packed.settings = None
    (warning,) = convert(packed.write(tmp_path / "in"), tmp_path / "out", dequantize=True).warnings
    assert "gptq_v2" in warning
    assert_decodes(tmp_path / "in", packed)


def test_scaled_activations_of_an_old_awq_model_are_refused(tmp_path):
    packed = files.awq()
    packed.settings = None
    source = packed.write(tmp_path / "in", {"layers.0.act.scales": torch.ones(8)})
    (source / "quant_config.json").write_text('{"w_bit": 4, "q_group_size": 32}')
    assert_refused(source, "scales an activation")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float32])
def test_comfys_marker_is_dropped(dtype, tmp_path):
    packed = files.kohya()
    assert_decodes(packed.write(tmp_path / "in", {"scaled_fp8": torch.zeros(2, dtype=dtype)}), packed)


def test_scales_of_activations_are_dropped_but_not_learned_vectors(tmp_path):
    others = {f"{STEM}input_scale": torch.ones(1), "attn.k_scale": torch.ones(()), "other.q_scale": torch.ones(8)}
    with ts.open(files.fp8_rows().write(tmp_path / "in", others), dequantize=True) as model:
        assert set(model) == {WEIGHT, "other.q_scale"}


@pytest.mark.parametrize("has_zero_points", [False, True])
def test_a_model_that_was_saved_uncompressed(has_zero_points, tmp_path):
    weight = files.scales(4, 32)
    parts = {"weight": weight, "weight_scale": files.scales(4, 1)}
    parts |= {"weight_zero_point": np.ones((4, 1), np.int8)} if has_zero_points else {}
    packed = files.Packed(parts, weight, files.compressed_settings(num_bits=4) | {"quantization_status": "frozen"})
    assert_decodes(packed.write(tmp_path / "in"), packed)


# Damage


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if SCHEMES[name]().settings])
def test_a_missing_part_is_refused(scheme, tmp_path):
    for suffix in SCHEMES[scheme]().parts.keys() - {"weight_format"}:
        packed = SCHEMES[scheme]()
        del packed.parts[suffix]
        assert_refused(packed.write(tmp_path / suffix), "can't be read")


@each_scheme
def test_a_misshapen_part_is_refused(scheme, tmp_path):
    for suffix, part in list(SCHEMES[scheme]().parts.items())[1:]:
        if part.ndim and suffix != "comfy_quant":
            packed = SCHEMES[scheme]()
            packed.parts[suffix] = torch.cat([torch.as_tensor(part)] * 3)
            assert_refused(packed.write(tmp_path / suffix), "can't be read")


def test_a_group_without_a_scale_is_refused(tmp_path, instruction_set):
    packed = files.gptq()
    packed.parts["g_idx"][-1] = 3
    assert_refused(packed.write(tmp_path / "in"), "names a group that has no scale")


@pytest.mark.parametrize("bad", [0, "x", [1], 1.5, {"a": 1}])
@pytest.mark.parametrize(("scheme", "key"), [("mlx", "bits"), ("mlx", "group_size"), ("packed", "num_bits")])
def test_damaged_settings_stop_only_decoding(scheme, key, bad, tmp_path):
    packed = SCHEMES[scheme]()
    packed.settings = files.compressed_settings(num_bits=bad) if scheme == "packed" else packed.settings | {key: bad}
    source = packed.write(tmp_path / "in")
    assert len(ts.inspect(source)["tensors"]) == len(packed.parts)
    assert_refused(source, "can't be read")


@pytest.mark.parametrize("entry", ["{", "[]", '{"_data": 1}', '{"_data": {"block_size": [0, 0]}}'])
def test_damaged_metadata_stops_only_decoding(entry, tmp_path):
    packed = files.torchao()
    packed.metadata[WEIGHT] = entry
    source = packed.write(tmp_path / "in")
    assert len(ts.inspect(source)["tensors"]) == len(packed.parts)
    assert_refused(source, "metadata")


def test_quanto_does_not_flatten_a_convolution(tmp_path):
    tensors = {name.replace("up_proj", "conv1"): tensor for name, tensor in files.quanto().tensors.items()}
    torch.save(tensors | {"layers.0.conv1.bias": torch.ones(files.ROWS)}, tmp_path / "in.pt")
    assert_refused(tmp_path / "in.pt", "doesn't save the shape")


@pytest.mark.consumer
@pytest.mark.parametrize("preset", ["W4A16_ASYM", "W8A8", "FP8", "FP8_BLOCK", "NVFP4"])
def test_transformers_loads_what_compressed_tensors_wrote(preset, tmp_path):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    model, expected = causal_model(**sizes), causal_model(**sizes)
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"], kv_cache_scheme=cache)
    library.apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            weights, zeros = layer.quantization_scheme.weights, getattr(layer, "weight_zero_point", None)
            layer.weight_scale.data = 2.0 ** torch.randint(-6, -4, layer.weight_scale.shape)
            if zeros is not None:
                zeros.data = (torch.randint(-2, 2, zeros.shape) * (not weights.symmetric)).to(zeros.dtype)
            if (overall := getattr(layer, "weight_global_scale", None)) is not None:
                overall.data.fill_(4)
            rounded = fake_quantize(layer.weight, layer.weight_scale, zeros, weights, global_scale=overall)
            expected.get_submodule(name).weight.data = rounded.detach()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "in", max_shard_size="20KB")
    compressor.update_config(tmp_path / "in")

    assert convert(tmp_path / "in", tmp_path / "out", dequantize=True).warnings == ()
    torch.testing.assert_close(logits(load_causal_model(tmp_path / "out")), logits(expected))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("bits", [3, 4])
def test_gptq_is_cast_as_it_is_decoded(bits, dtype, tmp_path, instruction_set):
    packed = files.gptq(bits, desc_act=True)
    weight = ts.open(packed.write(tmp_path / "in"), dequantize=True)[WEIGHT].astype(dtype)
    expected = torch.from_numpy(packed.values).float().to(getattr(torch, dtype))
    for rows in (slice(None), slice(3, 22)):
        assert torch.equal(torch.from_dlpack(weight[rows].copy()), expected[rows])


def test_an_overflow_while_gptq_is_cast_follows_the_policy(tmp_path):
    packed = files.gptq()
    packed.parts["scales"][1, -1] = 60000
    weight = ts.open(packed.write(tmp_path / "in"), dequantize=True)[WEIGHT]
    with pytest.raises(ts.TensorsmithError, match=f"{WEIGHT}.* overflows float16"):
        weight.astype("float16").copy()
    clamped = weight.astype("float16", overflow="saturate").numpy()
    np.testing.assert_array_equal(clamped, weight.numpy().clip(-65504, 65504).astype(np.float16))


def test_memory_when_every_chunk_overflows_on_many_threads(tmp_path, peak_mebibytes):
    rows, columns = 4096, 14336
    parts = {
        "qweight": np.full((columns // 8, rows), -1, np.int32),
        "qzeros": np.zeros((columns // 128, rows // 8), np.int32),
        "scales": np.full((columns // 128, rows), 10_000, np.float16),
        "g_idx": np.random.default_rng(0).permutation(np.arange(columns, dtype=np.int32) // 128),
    }
    files.Packed(parts, None, {"quant_method": "gptq", "bits": 4, "group_size": 128}).write(tmp_path / "in")
    options = "--dequantize", "--dtype", "f16", "--overflow", "saturate", "--threads", 16
    assert peak_mebibytes("convert", "in", "out/", *options) < 150
