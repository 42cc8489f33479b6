"""A weight and its parts are one thing."""

import json

import numpy as np
import pytest
import quantized_files as files
import torch
from library_models import convert, save
from quantized_files import SCHEMES, STEM

import tensorsmith as ts

WEIGHT, SCALE = f"{STEM}weight", f"{STEM}weight_scale"
FP8 = ["fp8", "fp8-blocks", "kohya", "comfy"]
NORM = {"norm.weight": torch.ones(4)}


def stored(source, **options):
    with ts.open(source, **options) as model:
        return {name: (tensor.dtype.name, tensor.tobytes()) for name, tensor in model.items()}


@pytest.fixture
def fp8(tmp_path):
    return files.fp8_rows().write(tmp_path / "fp8", NORM)


@pytest.mark.parametrize("scheme", [name for name in SCHEMES if name not in FP8])
def test_a_cast_leaves_parts_alone(scheme, tmp_path):
    source = SCHEMES[scheme]().write(tmp_path / "in", NORM)
    (warning,) = convert(source, tmp_path / "out", dtype="float64").warnings
    assert "--dequantize" in warning
    assert stored(tmp_path / "out") == stored(source) | {"norm.weight": ("float64", np.ones(4).tobytes())}


@pytest.mark.parametrize("scheme", FP8)
def test_a_cast_of_fp8_codes_is_refused_unless_they_are_kept(scheme, tmp_path):
    source = SCHEMES[scheme]().write(tmp_path / "in")
    for exclude in ([], ["*scale*"]):
        with pytest.raises(ts.TensorsmithError, match="--dequantize"):
            convert(source, tmp_path / "out", dtype="float16", exclude=exclude)
    assert convert(source, tmp_path / "out", dtype="float16", keep_dtype=[WEIGHT]).warnings == ()
    assert stored(tmp_path / "out") == stored(source)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("scheme", ["gptq", "bnb-int8", "packed", "mlx", "torchao"])
def test_shards_that_are_cast_one_by_one_keep_their_parts(scheme, tmp_path):
    for shard in SCHEMES[scheme]().write_shards(tmp_path / "in"):
        ts.convert(shard, tmp_path / shard.name, dtype="float64")
        assert stored(tmp_path / shard.name) == stored(shard)


def test_a_manager_casts_no_part(tmp_path):
    packed = SCHEMES["bnb-nf4"]()
    with ts.Manager() as manager:
        loaded = manager.load(packed.write(tmp_path / "in", NORM), dtype="float16")
        assert [name for name, tensor in loaded.items() if tensor.dtype.name == "float16"] == ["norm.weight"]
        save(loaded, tmp_path / "out", dtype="float16")
    assert stored(tmp_path / "out", exclude=["norm*"]) == stored(tmp_path / "in", exclude=["norm*"])


def test_parting_a_group_warns(fp8, tmp_path):
    warnings = convert(fp8, tmp_path / "out", exclude=[SCALE]).warnings
    assert any("only some parts" in warning and SCALE in warning for warning in warnings)
    assert set(stored(tmp_path / "out")) == {WEIGHT, "norm.weight"}


def test_a_filter_applies_after_decoding(fp8):
    values = files.fp8_rows().values
    assert stored(fp8, dequantize=True, include=[WEIGHT]) == {WEIGHT: ("float32", values.tobytes())}


@pytest.mark.parametrize("name", [WEIGHT, SCALE])
def test_a_part_is_not_permuted(name, fp8):
    with pytest.raises(ts.TensorsmithError, match="permuting it"):
        ts.open(fp8, permute=[f"{name}=1,0"])


@pytest.mark.parametrize(
    "change", [lambda w: ts.concatenate([w, w]), lambda w: w.copy_rows([(4, files.ROWS), (0, 4)]), lambda w: w[::-1]]
)
def test_codes_are_not_changed_without_their_scales(change, fp8, tmp_path):
    with ts.open(fp8) as model:
        with pytest.raises(ts.TensorsmithError, match="a plain cast"):
            save({"w": change(model[WEIGHT])}, tmp_path / "out", dtype="float16")
        with pytest.raises(ts.TensorsmithError, match="changed apart"):
            save({WEIGHT: change(model[WEIGHT]), SCALE: model[SCALE]}, tmp_path / "out")


def test_parts_that_are_joined_alike_stay_right(fp8, tmp_path):
    with ts.open(fp8) as model:
        save({name: ts.concatenate([model[name], model[name][:8]]) for name in (WEIGHT, SCALE)}, tmp_path / "out")
    values = files.fp8_rows().values
    assert stored(tmp_path / "out", dequantize=True)[WEIGHT][1] == np.concatenate([values, values[:8]]).tobytes()


def test_a_copy_of_the_codes_may_be_saved_with_their_scales(fp8, tmp_path):
    with ts.open(fp8) as model:
        save(dict(model) | {WEIGHT: model[WEIGHT].copy()}, tmp_path / "out")
    assert stored(tmp_path / "out") == stored(fp8)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_gguf_blocks_are_joined_as_they_are(tmp_path):
    values = np.random.default_rng(0).normal(size=(4, 64)).astype(np.float32)
    ts.save({"w": values}, tmp_path / "in.gguf", quantize="q8_0")
    with ts.open(tmp_path / "in.gguf") as model:
        assert ts.concatenate([model["w"], model["w"]]).tobytes() == 2 * model["w"].tobytes()


@pytest.mark.parametrize("scheme", ["fp8", "gptq"])
def test_a_weight_is_not_both_plain_and_quantised(scheme, tmp_path):
    sources = [SCHEMES[scheme]().write(tmp_path / "in"), tmp_path / "plain.pt"]
    torch.save({WEIGHT: torch.ones(files.ROWS, files.COLUMNS)}, sources[1])
    for order in (sources, sources[::-1]):
        with pytest.raises(ts.TensorsmithError, match="--dequantize"):
            ts.open(order, last_wins=True)
    assert stored(sources, last_wins=True, dequantize=True) == stored(sources[1])


def test_the_last_source_may_replace_a_whole_weight(fp8, tmp_path):
    other = files.fp8_rows()
    other.parts["weight_scale"] *= 2
    sources = [fp8, other.write(tmp_path / "other")]
    assert stored(sources, last_wins=True) == stored(fp8) | stored(sources[1])


@pytest.mark.parametrize("scheme", ["gptq", "bnb-nf4", "nvfp4"])
def test_shards_never_part_a_group(scheme, tmp_path):
    packed = SCHEMES[scheme]()
    convert(packed.write(tmp_path / "in", NORM), tmp_path / "out", max_shard_size=100)
    shards = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())["weight_map"]
    assert len({shards[name] for name in packed.tensors}) == 1


@pytest.mark.parametrize("scheme", SCHEMES)
def test_inspect_gives_the_true_shape_and_the_bits(scheme, tmp_path):
    packed = SCHEMES[scheme]()
    (entry,) = (each for each in ts.inspect(packed.write(tmp_path / "in"))["tensors"] if "quantization" in each)
    bits = 8 * sum(tensor.nbytes for tensor in packed.tensors.values()) / packed.values.size
    assert entry["name"] == next(iter(packed.tensors))
    assert entry["quantization"]["shape"] == list(packed.values.shape)
    assert entry["quantization"]["bits_per_weight"] == pytest.approx(bits, abs=1e-3)


def test_the_command_line_names_the_scheme_and_suggests_decoding(cli, tmp_path):
    packed = files.mlx()
    packed.write(tmp_path / "in")
    ts.save({WEIGHT: packed.values.astype(np.float32)}, tmp_path / "plain.npz")
    assert "MLX int4 of [32, 96], 6 bits a weight" in cli("inspect", "in").out
    assert "add --dequantize" in cli("diff", "in", "plain.npz").out
    assert cli("diff", "in", "plain.npz", "--dequantize").status == 0


def test_diff_leaves_an_open_model_as_it_is(fp8):
    with ts.open(fp8) as model:
        ts.diff(model, model, dequantize=True)
        assert {name: (tensor.dtype.name, tensor.tobytes()) for name, tensor in model.items()} == stored(fp8)


@pytest.mark.parametrize("scheme", ["bnb-nf4", "torchao"])
def test_verify_accepts_mislabelled_codes_and_zero_points_of_zero(scheme, tmp_path):
    packed = SCHEMES[scheme]()
    if scheme == "torchao":
        packed.parts["_weight_zero_point"][:] = 0
    else:
        packed.parts["weight"][0] = torch.nan
    result = ts.verify(packed.write(tmp_path / "in"))
    assert (result.faults, result.warnings) == ((), ())


def test_showing_codes_says_what_they_are(tmp_path):
    parts = {"a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "a.weight_scale": torch.tensor(2.0)}
    ts.save(parts, path := tmp_path / "a.safetensors")
    assert "FP8 codes; --dequantize" in ts.show(path, "a.weight").title
    assert ts.show(path, "a.weight", dequantize=True).title == "a.weight: float32 [2, 2]"
