"""Renaming, permuting, merging and dequantising, against torch."""

import json

import pytest
import safetensors.torch
import torch
from oracles import assert_holds, assert_same, safetensors_metadata

import tensorsmith as ts

A, B = torch.randn(2, 3, 4), torch.randn(5)


@pytest.fixture
def model(tmp_path):
    def save(tensors, quantization=None, name="model"):
        (folder := tmp_path / name).mkdir()
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        config = {"model_type": "toy", **({"quantization_config": quantization} if quantization else {})}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return save


def fp8(*shape):
    return (torch.randn(shape) * 50).to(torch.float8_e4m3fn)


def expanded(scales, blocks, shape):
    for axis, block in enumerate(blocks):
        scales = scales.float().repeat_interleave(block, axis).narrow(axis, 0, shape[axis])
    return scales


def test_transforms_combine_in_one_pass(cli, tmp_path):
    torch.save({"module.h.1.w": A, "module.norm": B, "module.tied": A}, tmp_path / "a.pt")
    ts.save({"norm": B + 1, "extra": B}, tmp_path / "b.safetensors")
    command = ["convert", "a.pt", "b.safetensors", "c.safetensors", "--rename", r"^module\.(?=\w)=", "--dtype", "bf16"]
    command += ["--rename", r"h\.(\d)=layers.\1", "--permute", "layers.*=2,0,1", "--keep-dtype", "norm"]
    assert cli(*command).is_error("clash", "'norm'", "--last-wins")
    plan = [" ".join(line.split()) for line in cli(*command, "--last-wins", "--dry-run").out.splitlines()]
    steps = "renamed from module.h.1.w, permuted by [2, 0, 1], cast from float32"
    assert plan[1:3] == [
        f"layers.1.w bfloat16 [4, 2, 3] 48 B a.pt {steps}",
        "norm float32 [5] 20 B b.safetensors copied",
    ]
    assert "1 tensor that b.safetensors replaces" in cli(*command, "--last-wins").out
    expected = {"layers.1.w": A.permute(2, 0, 1).bfloat16(), "norm": B + 1, "tied": A.bfloat16(), "extra": B.bfloat16()}
    assert_holds(tmp_path / "c.safetensors", expected)
    assert f"c.safetensors {(tmp_path / 'c.safetensors').stat().st_size} B" in plan


def test_the_other_commands_take_transforms_too(model):
    folder = model({"a": A})
    options = {"rename": {"a": "b"}, "permute": {"b": (2, 1, 0)}}
    assert_holds(folder, {"b": A.permute(2, 1, 0)}, **options)
    assert (
        ts.inspect(folder, **options)["tensors"][0]["shape"] == list(ts.show(folder, "b", **options).shape) == [4, 3, 2]
    )
    assert ts.diff(folder, {"a": A.permute(2, 1, 0)}, permute_a="a=2,1,0").equal


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rename": "[ab]=c"}, "both 'a' and 'b' would become 'c'"),
        ({"rename": "(=c"}, "not valid"),
        ({"rename": r"a=\1"}, "not valid"),
        ({"rename": "a"}, "PATTERN=VALUE"),
        ({"permute": "*=1,0,2"}, r"'b', of shape \[5\]"),
        ({"permute": "c=1,0"}, "matches no tensor"),
        ({"permute": "a=x"}, "list of axes"),
    ],
)
def test_bad_rules(model, options, cause):
    with pytest.raises(ts.TensorsmithError, match=cause):
        ts.open(model({"a": A, "b": B}), **options)


def test_ties_written_once_load_as_the_reference_expects(tmp_path):
    def tied():
        layers = torch.nn.Sequential(torch.nn.Embedding(4, 3), torch.nn.Linear(3, 4, bias=False))
        layers[1].weight = layers[0].weight
        return layers

    torch.save((original := tied()).state_dict(), tmp_path / "a.pt")
    out = tmp_path / "b.safetensors"
    assert ts.convert(tmp_path / "a.pt", out, dedupe=True).tensors == ("0.weight",)
    assert safetensors_metadata(out) == {"format": "pt", "1.weight": "0.weight"}
    safetensors.torch.load_model(loaded := tied(), out)
    assert torch.equal(loaded[1].weight, original[1].weight)


@pytest.mark.usefixtures("instruction_set", "tiny_chunks")
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
@pytest.mark.parametrize(
    ("shape", "grid", "blocks"),
    [
        ((20, 30), (3, 2), (8, 16)),
        ((16, 32), (2, 2), (8, 16)),
        ((3, 9, 17), (3, 2, 2), (1, 8, 16)),
        ((12, 12), (12, 1), (1, 12)),
        ((12, 12), (12,), (1, 12)),
        ((12, 7), (1, 7), (12, 1)),
        ((5, 3, 2, 2), (5, 1, 1, 1), (1, 3, 2, 2)),
        ((6, 7), (), (6, 7)),
    ],
)
def test_fp8(model, scale_dtype, shape, grid, blocks):
    weight, scales = fp8(*shape), (torch.rand(grid) + 0.1).to(scale_dtype)
    folder = model(
        {"w.weight": weight, "w.weight_scale_inv": scales}, {"quant_method": "fp8", "weight_block_size": [8, 16]}
    )
    expected = weight.float() * expanded(scales.reshape(*grid, *[1] * (len(shape) - len(grid))), blocks, shape)
    assert_holds(folder, {"w.weight": expected}, dequantize=True, include="*.weight")
    assert_same(
        ts.open(folder, dequantize=True)["w.weight"][1:, ::-2].transpose(),
        expected[1:].flip(1)[:, ::2].permute(*range(len(shape))[::-1]),
    )


@pytest.mark.usefixtures("tiny_chunks")
def test_mxfp4(model):
    blocks, scales = (
        torch.randint(256, (2, 3, 4, 16), dtype=torch.uint8),
        torch.randint(100, 150, (2, 3, 4), dtype=torch.uint8),
    )
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([table, -table])[torch.stack([blocks & 15, blocks >> 4], -1).long()].reshape(2, 3, 4, 32)
    expected = torch.ldexp(values, scales.int()[..., None] - 127).reshape(2, 3, 128)
    folder = model({"up_blocks": blocks, "up_scales": scales, "up_bias": B}, {"quant_method": "mxfp4"})
    assert_holds(folder, {"up": expected, "up_bias": B}, dequantize=True)
    assert_same(ts.open(folder, dequantize=True)["up"][..., 3:77:3], expected[..., 3:77:3])


def test_the_written_config_loses_its_quantisation(model, tmp_path):
    folder = model({"weight": (weight := fp8(4, 4)), "weight_scale": torch.tensor(0.5)}, {"quant_method": "fp8"})
    ts.convert(folder, f"{tmp_path}/out/", dequantize=True, dtype="bf16")
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"model_type": "toy"}
    assert_holds(tmp_path / "out", {"weight": (weight.float() / 2).bfloat16()})
    assert ts.diff(folder, tmp_path / "out", dequantize=True).equal


def test_scaled_fp8_is_never_cast_without_its_scales(model, tmp_path):
    named, declared = (
        model({"weight": fp8(2), "weight_scale": B[0]}),
        model({"w": fp8(2)}, {"quant_method": "fp8"}, "lone"),
    )
    for source, options in ((named, {"exclude": "*scale", "rename": "^=x."}), (declared / "model.safetensors", {})):
        with pytest.raises(ts.TensorsmithError, match="--dequantize"):
            ts.convert(source, tmp_path / "out.safetensors", dtype="bf16", **options)
    ts.convert(model({"w": fp8(2)}, name="plain"), tmp_path / "out.safetensors", dtype="bf16")


INTEGERS = torch.zeros(2, 2, dtype=torch.int8)


@pytest.mark.parametrize(
    ("tensors", "quantization", "cause"),
    [
        ({"q.qweight": INTEGERS}, {"quant_method": "awq"}, "awq"),
        ({"q.qweight": INTEGERS}, None, "GPTQ"),
        ({"q.weight": INTEGERS, "q.weight.absmax": B}, None, "bitsandbytes"),
        ({"q.weight": INTEGERS, "q.weight_scale": B}, {"quant_method": "compressed-tensors"}, "int8 weights"),
        ({"q.weight": INTEGERS, "q.scales": B}, {"bits": 4}, "int8 weights"),
        ({"q.weight": fp8(4), "q.weight_scale": B[:1].clone(), "q.weight_scale_inv": B[:1].clone()}, None, "both"),
        ({"q.weight": B}, {"quant_method": "aqlm"}, "aqlm"),
        ({"q.weight": fp8(4)}, {"quant_method": "fp8"}, "scales are missing"),
        ({"q.weight": fp8(200, 300), "q.weight_scale": torch.ones(2, 3)}, None, "without config.json"),
        (
            {"q.weight": fp8(8, 8), "q.weight_scale": torch.ones(2, 2)},
            {"weight_block_size": [2, 2]},
            r"\[2, 2\] of config",
        ),
    ],
)
def test_what_cant_be_decoded_is_refused_by_name(model, tensors, quantization, cause):
    with pytest.raises(ts.TensorsmithError, match=cause):
        ts.open(model(tensors, quantization), dequantize=True)


def test_a_weight_is_never_parted_from_its_scales(model, tmp_path):
    whole = model({"weight": fp8(2, 2), "weight_scale": torch.ones(2, 1)})
    weight, scales = model({"weight": fp8(2, 2)}, name="w"), model({"weight_scale": torch.ones(2, 1)}, name="s")
    for source, options in (
        (whole, {"permute": "weight=1,0"}),
        ([whole, weight], {"last_wins": True}),
        ([weight, scales], {"dtype": "bf16"}),
        ([weight, scales], {"dequantize": True}),
    ):
        with pytest.raises(ts.TensorsmithError, match="scales"):
            ts.convert(source, tmp_path / "out.safetensors", **options)
    assert "no scales" in ts.convert(weight, tmp_path / "out.safetensors", dequantize=True).left_out[0]


def test_merged_metadata_and_aliases_are_not_lost(tmp_path):
    tied = torch.ones(2, 32)
    torch.save({"a": tied, "b": tied, "step": 1}, tmp_path / "a.pt")
    torch.save({"c": B, "step": 2}, tmp_path / "b.pt")
    result = ts.convert([tmp_path / "a.pt", tmp_path / "b.pt"], tmp_path / "c.gguf", dedupe=True, quantize="q8_0")
    assert (result.tensors, ts.open(tmp_path / "c.gguf").metadata["step"], "'step'" in result.left_out[0]) == (
        ("a", "c"),
        "1",
        True,
    )
    assert ts.convert(tmp_path / "a.pt", tmp_path / "c.pt", dedupe=True).tensors == ("a", "b")
    with pytest.raises(ts.TensorsmithError, match="can't hold"):
        ts.convert(tmp_path / "a.pt", tmp_path / "c.npz", dedupe=True)


def test_dequantised_weights_stay_tied_only_if_their_scales_are(tmp_path):
    weight, scale = fp8(2, 2), torch.tensor(2.0)
    scales = {"a.weight_scale": scale, "b.weight_scale": scale, "c.weight_scale": scale + 1}
    torch.save({f"{name}.weight": weight for name in "abc"} | scales, tmp_path / "a.pt")
    assert ts.inspect(tmp_path / "a.pt", dequantize=True)["ties"] == [["a.weight", "b.weight"]]
