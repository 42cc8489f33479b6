"""Writing nested objects, judged by `torch.load`."""

import argparse
import enum
import io
import os
import pickle
import zipfile
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from nested_objects import Training, assert_same, random_object

import tensorsmith as ts
from tensorsmith.output import writing

Pair = namedtuple("Pair", "first second")


class Mode(enum.Enum):
    FAST = 1


@dataclass(eq=False)
class Config:
    scale: object


class Command:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source.pt"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output.pt"


@pytest.mark.parametrize("weights_only", [True, False])
def test_random_objects_are_converted_and_saved(source, output, weights_only):
    for seed in range(100):
        value = random_object(seed, weights_only=weights_only)
        torch.save(value, source)
        ts.convert(source, output, keep_nesting=True, force=True, verify=seed < 10)
        assert_same(torch.load(output, weights_only=weights_only), torch.load(source, weights_only=weights_only))
        encoded = io.BytesIO(ts.encode(value, "pt", keep_nesting=True))
        assert_same(torch.load(encoded, weights_only=weights_only), value)


@pytest.mark.parametrize("way", ["convert", "save", "open"])
def test_training_goes_on_exactly(source, output, way):
    run = Training(0).train(3)
    torch.save(run.state(), source)
    if way == "convert":
        ts.convert(source, output, keep_nesting=True, verify=True)
    elif way == "save":
        ts.save(run.state(), output, keep_nesting=True, verify=True)
    else:
        with ts.open(source) as checkpoint:
            ts.save(checkpoint, output, keep_nesting=True)
    expected = run.train(4).state()
    assert_same(Training(1).restore(torch.load(output)).train(4).state(), expected)


def test_a_shrunk_optimizer_loads(cli, source, output):
    run = Training(0).train(1)
    run.optimizer.state[run.model[0].weight]["step"].fill_(1001)
    torch.save(run.state(), source)
    arguments = ("convert", source, output, "--keep-nesting", "--root", "optimizer", "--dtype", "bf16")
    assert "cast from float32" in cli(*arguments, "--dry-run").out
    assert not output.exists()
    done = cli(*arguments, "--verify")
    assert (done.status, done.err) == (0, "")
    assert "the cast of 'state.0.step'" in done.out
    shrunk, fresh = torch.load(output), Training(1)
    assert_same(shrunk["state"][0]["exp_avg"], run.optimizer.state_dict()["state"][0]["exp_avg"].bfloat16())
    fresh.optimizer.load_state_dict(shrunk)
    assert fresh.train(1).optimizer.state[fresh.model[0].weight]["step"] == 1002


def test_warnings_about_an_optimizer(source, output):
    torch.save(Training(0).train(1).optimizer.state_dict(), source)
    with pytest.warns(UserWarning, match="add --keep-nesting"):
        ts.convert(source, output, dry_run=True)
    with pytest.warns(UserWarning, match="use --dtype bf16"):
        ts.convert(source, output, keep_nesting=True, dtype="fp16", overflow="saturate", dry_run=True)
    assert not ts.convert(source, output.with_suffix(".safetensors")).warnings


def test_patterns_and_files_without_tensors(source, output):
    torch.save({"model": {"w": torch.ones(2)}, "ema": {"w": torch.zeros(2)}, "log": "x" * 2**21}, source)
    result = ts.convert(source, output, keep_nesting=True, exclude="ema.*")
    assert result.left_out == ("1 tensor by pattern",)
    assert_same(torch.load(output), {"model": {"w": torch.ones(2)}, "ema": {}, "log": "x" * 2**21})
    torch.save(scheduler := Training(0).scheduler.state_dict(), source)
    ts.convert(source, output, keep_nesting=True, force=True)
    assert_same(torch.load(output), scheduler)


def test_an_open_checkpoint_keeps_its_root(source, output):
    torch.save({"run": {"w": [torch.ones(1)], "epoch": 2}, "other": 1}, source)
    with ts.open(source, root="run") as checkpoint:
        ts.save(checkpoint, output, keep_nesting=True)
    assert_same(torch.load(output), {"w": [torch.ones(1)], "epoch": 2})


def test_views_go_on_sharing_and_attributes_stay(source, output):
    base, parameter = torch.arange(12.0).reshape(3, 4), torch.nn.Parameter(torch.ones(1))
    base.note = parameter.note = "kept"
    torch.save([base, base[1], parameter], source)
    ts.convert(source, output, keep_nesting=True)
    found = torch.load(output)
    assert_same(found, [base, base[1], parameter])
    assert found[1].data_ptr() == found[0][1].data_ptr()


def test_classes_become_plain_data_and_their_code_is_not_passed_on(source, output, tmp_path):
    weight = torch.ones(2)
    value = {"config": Config(weight), Mode.FAST: Pair(1, weight), Config(0): torch.__version__}
    expected = {"config": {"scale": weight}, 1: (1, weight), "key 2": str(torch.__version__)}
    torch.save(value | {"hook": Command(tmp_path / "ran")}, source)
    with pytest.warns(UserWarning, match=r"mkdir.*Config.*written as plain dicts"):
        ts.convert(source, output, keep_nesting=True)
    assert_same(torch.load(output, weights_only=False), expected | {"hook": str(tmp_path / "ran")})
    assert not (tmp_path / "ran").exists()
    with pytest.warns(UserWarning, match="written as plain dicts"):
        ts.save(value, output, keep_nesting=True, force=True)
    assert_same(torch.load(output), expected)


def test_a_namespace_stays_one(source, output):
    torch.save({"args": argparse.Namespace(lr=0.1)}, source)
    ts.save(ts.load(source), output, keep_nesting=True)
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert torch.load(output) == {"args": argparse.Namespace(lr=0.1)}


def test_a_random_state_loads_with_the_globals_that_transformers_allows(output):
    state = np.random.RandomState(0).get_state()
    ts.save(state, output, keep_nesting=True)
    with torch.serialization.safe_globals(
        [np._core.multiarray._reconstruct, np.ndarray, np.dtype, np.dtypes.UInt32DType]
    ):
        assert_same(torch.load(output), state)


def test_large_arrays_and_tensors_are_streamed(source, output, peak_mebibytes):
    array = np.arange(40 * 2**20, dtype="float32")
    torch.save({"array": [array], "tensor": torch.from_numpy(array), "after": np.ones(2)}, source, pickle_protocol=4)
    assert peak_mebibytes("convert", source, output, "--keep-nesting", "--verify") < 150
    assert zipfile.ZipFile(output).testzip() is None
    found = torch.load(output, weights_only=False)
    assert np.array_equal(found["array"][0], array)
    assert np.array_equal(found["tensor"].numpy(), array)


def test_a_flat_source_gives_a_dict(tmp_path, output):
    ts.save({"a.b": torch.ones(2)}, tmp_path / "flat.safetensors", metadata={"note": "x"})
    result = ts.convert(tmp_path / "flat.safetensors", output, keep_nesting=True)
    assert "the metadata 'note'" in result.left_out[0]
    assert_same(torch.load(output), {"a.b": torch.ones(2)})


def test_verifying_finds_a_wrong_byte(output, monkeypatch):
    fill = writing.fill

    def spoiling(file, write_at, executor):
        fill(file, write_at, executor)
        write_at(file.payloads[0][0], b"\1")

    monkeypatch.setattr(writing, "fill", spoiling)
    with pytest.raises(ts.TensorsmithError, match=r"'a\.0' didn't read back"):
        ts.save({"a": [torch.ones(2)]}, output, keep_nesting=True, verify=True)


def test_refusals(source, output, tmp_path):
    nested = {"model": {"w": torch.ones(1)}}
    for value in (nested, [torch.ones(1)]):
        with pytest.raises(ts.TensorsmithError, match="give keep_nesting=True"):
            ts.save(value, output)
    for destination in (tmp_path / "model.safetensors", f"{tmp_path}/folder/"):
        with pytest.raises(ts.TensorsmithError, match="--keep-nesting is for PyTorch output"):
            ts.save(nested, destination, keep_nesting=True)
    with pytest.raises(ts.TensorsmithError, match="and no metadata"):
        ts.save(nested, output, keep_nesting=True, metadata={"a": 1})
    with pytest.raises(ts.TensorsmithError, match=r"'run\.model' is a .*Linear.*Give its state_dict"):
        ts.save({"run": {"model": torch.nn.Linear(1, 1)}}, output, keep_nesting=True)
    source.write_bytes(pickle.PROTO + b"\2" + b"]" * 3000 + b"a" * 2999 + b".")
    with pytest.raises(ts.TensorsmithError, match="nested too deeply"):
        ts.convert(source, output, keep_nesting=True)
    assert not output.exists()


def test_a_cast_spares_bookkeeping_and_what_numpy_could_not_load(source, output):
    spared = {"best_score": torch.tensor(0.8113), "tokens": torch.tensor(123456789.0, dtype=torch.float64)}
    torch.save(spared | {"losses": np.float32([0.1, 0.2]), "w": torch.ones(2)}, source)
    ts.convert(source, output, keep_nesting=True, dtype="bf16")
    loaded = torch.load(output, weights_only=False)
    torch.testing.assert_close({name: loaded[name] for name in spared}, spared, rtol=0, atol=0)
    assert (loaded["losses"].dtype, loaded["w"].dtype) == (np.float32, torch.bfloat16)
