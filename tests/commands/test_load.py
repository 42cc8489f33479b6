"""`load`, against `torch.load` and against what torch then does with the result."""

import argparse
import copy
import enum
import io
import json
import os
import pickle
import random
import subprocess
import sys
from collections import OrderedDict, namedtuple

import ml_dtypes
import numpy as np
import pytest
import torch
from nested_objects import Training, assert_same, random_object
from safetensors.torch import save_file
from tensorflow_files import write_saved_model

import tensorsmith as ts

Point = namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = "red"


class Settings(dict):
    pass


class Exploit:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def saved(tmp_path):
    def save(value, name="saved.pt", **options):
        torch.save(value, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize("is_zip", [True, False])
def test_random_objects_load_as_with_torch(saved, is_zip):
    for seed in range(150):
        path = saved(random_object(seed, weights_only=False), _use_new_zipfile_serialization=is_zip)
        if is_zip or b"float8" not in path.read_bytes():  # which torch can't read back from a legacy file
            assert_same(ts.load(path, "torch"), torch.load(path, weights_only=False))


def test_training_goes_on_exactly(saved):
    run = Training(0).train(3)
    path = saved(run.state())
    expected = run.train(4).state()
    assert_same(Training(1).restore(ts.load(path, "torch")).train(4).state(), expected)


def test_random_states_can_be_set_again(saved):
    np.random.seed(1)
    path = saved({"numpy": np.random.get_state(), "python": random.getstate()})
    expected = np.random.rand(), random.random()
    state = ts.load(path, "torch", dtype="bf16")
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    assert (np.random.rand(), random.random()) == expected


def test_a_pickles_code_is_not_run(saved, tmp_path):
    path = saved({"weight": torch.ones(2), "hook": Exploit(tmp_path / "ran")})
    hook = ts.load(path, "torch")["hook"]
    assert (hook._class_name, hook._arguments) == (f"{os.name}.mkdir", (str(tmp_path / "ran"),))
    assert not (tmp_path / "ran").exists()
    torch.load(path, weights_only=False)
    assert (tmp_path / "ran").exists()


def test_unknown_classes_are_inert(saved):
    model = torch.nn.Sequential(OrderedDict(fc=torch.nn.Linear(2, 3)))
    arguments = argparse.Namespace(lr=0.1, name="run", layers=[1, 2])
    arguments.itself = arguments
    objects = [arguments, model, Colour.RED, Point(1, 2), Settings(depth=3), torch.nn.ReLU]
    arguments, module, colour, point, settings, relu = ts.load(saved(objects), "torch")
    assert vars(arguments) == {"lr": 0.1, "name": "run", "layers": [1, 2], "itself": arguments}
    assert repr(arguments) == (
        "<inert argparse.Namespace(lr=0.1, name='run', layers=[1, 2], itself=<inert argparse.Namespace>)>"
    )
    assert_same(module.fc.weight, model.fc.weight)
    assert (colour.value, tuple(point), settings.depth, dict(settings)) == ("red", (1, 2), 3, {"depth": 3})
    assert (len(settings), bool(arguments)) == (1, True)
    assert repr(relu) == "<inert torch.nn.modules.activation.ReLU>"
    assert copy.deepcopy(arguments).itself.lr == pickle.loads(pickle.dumps(arguments)).lr == 0.1
    with pytest.raises(AttributeError, match="no attribute 'forward'"):
        module.forward()


def test_tensors_as_keys(saved):
    optimizer = ts.load(saved(Training(0).train(1).optimizer), "torch")
    first = optimizer.param_groups[0]["params"][0]
    assert optimizer.state[first]["exp_avg"].shape == first.shape


def test_attributes_of_tensors(saved):
    parameter, plain = torch.nn.Parameter(torch.ones(2)), torch.ones(2)
    parameter.is_shared, plain.extra = True, [torch.zeros(1)]
    path = saved([parameter, plain])
    assert_same(ts.load(path, "torch"), [parameter, plain])
    with pytest.warns(UserWarning, match="left out the attributes of '1'"):
        assert ts.load(path)[1].tolist() == [1, 1]


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_results_are_writable_share_as_they_did_and_outlive_the_file(saved, framework, tiny_chunks):
    base = torch.arange(600.0).reshape(20, 30)
    path = saved({"all": base, "row": base[1], "turned": base.t(), "other": base.clone()})
    found = ts.load(path, framework, threads=3)
    path.write_bytes(bytes(path.stat().st_size))
    assert found["all"].tolist() == base.tolist()
    found["row"][2] = -1
    assert (found["all"][1, 2], found["turned"][2, 1], found["other"][1, 2]) == (-1, -1, 32)


def test_a_small_view_does_not_bring_its_whole_storage(saved):
    found = ts.load(saved(torch.arange(10_000.0).reshape(100, 100)[:, 3]), "torch")
    assert (found.tolist(), found.untyped_storage().nbytes()) == (list(range(3, 10_000, 100)), 400)


def test_numpy_needs_no_torch(saved):
    values = [torch.ones(2, dtype=torch.bfloat16), torch.Size([2]), torch.device("cuda", 0), torch.float16]
    code = "import sys, tensorsmith as ts; a, *b = ts.load(sys.argv[1]); print(a, a.dtype, b, 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, saved(values)], text=True)
    assert printed == "[1 1] bfloat16 [(2,), 'cuda:0', 'torch.float16'] False\n"


def test_float4_is_in_pairs_for_torch_alone(saved):
    pairs = torch.tensor([[0x21, 0x43]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert_same(ts.load(saved(pairs), "torch"), pairs)
    assert_same(ts.load(saved(pairs)), np.array([[0.5, 1, 1.5, 2]], ml_dtypes.float4_e2m1fn))


def test_plain_values_are_read_without_tensors(saved):
    settings = {"lr": 1e-3, "layers": [2, 4], "bias": False, "name": None}
    path = saved({"state_dict": {"w": torch.ones(9)}, "pair": [torch.ones(1), 2], "settings": settings, "epoch": 3})
    read = []
    found = ts.load(path, exclude="*", progress=lambda *counts: read.append(counts))
    assert_same(found, {"state_dict": {}, "pair": [None, 2], "settings": settings, "epoch": 3})
    assert not read
    assert_same(ts.load(path, root="settings"), settings)
    assert_same(ts.load(path, root="settings.layers.1"), 4)
    assert ts.load(path, root="state_dict.w").shape == (9,)
    with pytest.raises(ts.TensorsmithError, match=r"nothing is under the root 'setting'.*'settings'"):
        ts.load(path, root="setting")


def test_a_root_may_end_inside_a_state_dicts_keys(saved):
    model = torch.nn.Sequential(OrderedDict(encoder=Training(0).model, head=torch.nn.Linear(2, 2)))
    found = ts.load(saved({"state_dict": model.state_dict()}), "torch", root="state_dict.encoder")
    assert_same(found, model.encoder.state_dict())


def test_each_name_of_a_shared_tensor_is_chosen_alone(saved):
    weight = torch.ones(2)
    shared = {"w": weight}
    path = saved({"model": {"a": weight, "b": weight}, "ema": {"a": weight}, "first": shared, "second": shared})
    found = ts.load(path, "torch", exclude=["model.a", "ema.*"])
    assert_same(found, {"model": {"b": weight}, "ema": {}, "first": shared, "second": shared})
    assert_same(ts.load(path, "torch", root="second"), shared)
    with pytest.raises(ts.TensorsmithError, match="one entry of a shared container"):
        ts.load(path, dtype="fp16", keep_dtype="first.*")


def test_a_new_name_goes_into_the_deepest_dict_on_its_path(saved):
    weight = torch.ones(2)
    path = saved({"model": {"module.w": weight}, "epoch": 1})
    assert_same(ts.load(path, "torch", rename=r"module\.="), {"model": {"w": weight}, "epoch": 1})
    assert_same(ts.load(path, "torch", rename="model=net"), {"model": {}, "epoch": 1, "net.module.w": weight})
    with pytest.raises(ts.TensorsmithError, match="'epoch' is taken"):
        ts.load(path, rename=".+=epoch")
    with pytest.raises(ts.TensorsmithError, match="no dict that the new name 'w'"):
        ts.load(saved([weight]), rename="0=w")


def test_a_cast_spares_the_counters(saved):
    state = Training(0).train(1).state()
    state["optimizer"]["state"][0]["step"].fill_(1001)
    found = ts.load(saved(state), "torch", dtype=torch.bfloat16, keep_dtype="*.bias")
    moments = state["optimizer"]["state"][0]
    expected = {key: each if key == "step" else each.bfloat16() for key, each in moments.items()}
    assert_same(found["optimizer"]["state"][0], expected)
    assert_same([found["rng"], found["model"]["0.bias"]], [state["rng"], state["model"]["0.bias"]])
    assert found["model"]["0.weight"].data_ptr() == found["model"]["3.weight"].data_ptr()


def test_a_file_inside_bytes_stays_bytes(saved):
    torch.save({"w": torch.ones(2)}, inner := io.BytesIO())
    path = saved({"blob": inner.getvalue()})
    assert ts.load(path) == {"blob": inner.getvalue()}
    assert ts.load(ts.decode(ts.load(path, root="blob")))["w"].tolist() == [1, 1]
    with pytest.warns(UserWarning, match=r"'blob\.w': inside a bytes value"):
        ts.load(path, dtype="fp16")


@pytest.mark.parametrize("protocol", range(6))
def test_plain_pickles(file, protocol):
    value = {"w": np.arange(300.0), "names": np.array(["a", "bc"]), 3: (np.float16(2), b"\xff", {frozenset({1}): 2})}
    assert_same(ts.load(file(pickle.dumps(value, protocol)), "torch"), value)


@pytest.mark.parametrize("protocol", range(6))
def test_types_with_instructions_of_their_own_in_later_protocols(file, protocol):
    values = [set(), {1, (2, 3)}, frozenset({"a"}), {frozenset({4})}, bytearray(b"\xff"), bytearray(b"\xfe" * 5000)]
    found = ts.load(file(pickle.dumps(values, protocol)))
    assert [(type(each), each) for each in found] == [(type(each), each) for each in values]


def test_appended_objects_are_entries(file):
    path = file(pickle.dumps({"w": np.ones(1)}) + pickle.dumps([np.zeros(1), "note"]))
    assert_same(ts.load(path), {"w": np.ones(1), "object_1": [np.zeros(1), "note"]})


def test_shards_and_other_formats_give_a_flat_dict(saved, tmp_path):
    tensors = {"a.w": torch.ones(2), "b.w": torch.zeros(3)}
    files = {name: saved({name: tensor}, f"{name}.bin").name for name, tensor in tensors.items()}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(ts.load(tmp_path, "torch"), tensors)
    assert_same(ts.load([tmp_path / name for name in files.values()], "torch"), tensors)
    save_file(tensors, tmp_path / "flat.safetensors")
    assert_same(ts.load(tmp_path / "flat.safetensors", "torch"), tensors)


def test_a_later_source_replaces_tensors_in_the_first(saved):
    sources = saved({"model": {"w": torch.ones(1)}, "epoch": 2}), saved({"model.w": torch.zeros(1)}, "new.pt")
    with pytest.warns(UserWarning, match="those of the first source alone"):
        assert_same(ts.load(sources, "torch", last_wins=True), {"model": {"w": torch.zeros(1)}, "epoch": 2})


def test_damage_is_found(saved):
    path = saved({"w": torch.full((1000,), 7, dtype=torch.uint8)})
    path.write_bytes(path.read_bytes().replace(b"\7" * 1000, b"\7" * 999 + b"\6"))
    with pytest.raises(ts.TensorsmithError, match="It holds 'w'"):
        ts.load(path)


def test_refusals_give_advice_that_works(saved, tmp_path):
    sparse = saved({"s": torch.eye(2).to_sparse()})
    with pytest.raises(ts.TensorsmithError, match="densify"):
        ts.load(sparse)
    assert_same(ts.load(sparse, "torch", densify=True), {"s": torch.eye(2)})
    ts.save({"w": np.ones((2, 32), "float32")}, tmp_path / "blocks.gguf", tensor_type="w=q8_0")
    with pytest.raises(ts.TensorsmithError, match=r"NumPy can't hold 'w' as q8_0.*dequantize=True"):
        ts.load(tmp_path / "blocks.gguf")
    assert ts.load(tmp_path / "blocks.gguf", dequantize=True)["w"].shape == (2, 32)
    with pytest.raises(ts.TensorsmithError, match="'numpy' or 'torch', not 'jax'"):
        ts.load(sparse, "jax")


def test_shared_parts_cost_only_once(file):
    twins = ()
    for _ in range(100):
        twins = (twins, twins)
    found = ts.load(file(pickle.dumps(twins, 2)))
    assert found[0] is found[1]
    in_a_set = b"\x80\2cbuiltins\nset\n]" + pickle.dumps(twins, 2)[2:-1] + b"a\x85R."
    with pytest.raises(ts.TensorsmithError, match="more than 1,000 parts"):
        ts.load(file(in_a_set))


def test_a_part_of_a_model_is_a_warning_and_a_selection_is_none(tmp_path, recwarn):
    ts.save({"m.a": [1.0], "m.b": [2.0], "c": [3.0]}, f"{tmp_path}/", max_shard_size=8)
    assert list(ts.load(tmp_path, root="m", exclude="b")) == ["a"]
    assert not recwarn
    with pytest.warns(UserWarning, match="only part of the model"):
        ts.load(tmp_path / "model-00001-of-00003.safetensors")


def test_a_saved_model_s_graph_is_no_warning(tmp_path, recwarn):
    folder = write_saved_model(tmp_path, {"w": np.arange(3, dtype="float32")})
    assert [array.tolist() for array in ts.load(folder).values()] == [[0, 1, 2]]
    assert not recwarn


def test_a_whole_module_gives_its_state_dict(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.Sequential(torch.nn.BatchNorm1d(3)))
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    torch.save(model, tmp_path / "whole.pt")
    torch.testing.assert_close(ts.load(tmp_path / "whole.pt", "torch").state_dict(), model.state_dict())


def test_classes_that_only_wrap_data_give_the_data(tmp_path):
    def instance(name, state):
        return b"c" + name.encode() + b"\n)\x81}(" + state + b"ub"

    node = instance("omegaconf.nodes\nAnyNode", b"U\7_parentNU\4_valK\5")
    config = instance("omegaconf.dictconfig\nDictConfig", b"U\x08_content}U\2lr" + node + b"s")
    frozen = b"cflax.core.frozen_dict\nFrozenDict\n}U\1aK\1s\x85R"
    (tmp_path / "a.pkl").write_bytes(b"\x80\2](" + config + frozen + b"e.")
    assert ts.load(tmp_path / "a.pkl") == [{"lr": 5}, {"a": 1}]


def test_a_frozen_dict_has_the_names_of_a_plain_one(file):
    parameters = pickle.dumps({"dense": {"kernel": np.ones(2)}}, 2)[2:-1]
    path = file(b"\x80\2}U\6paramscflax.core.frozen_dict\nFrozenDict\n" + parameters + b"\x85Rs.")
    with ts.open(path) as checkpoint:
        assert list(checkpoint) == ["params.dense.kernel"]
        assert checkpoint.origin.foreign_classes == ("flax.core.frozen_dict.FrozenDict",)
    assert_same(ts.load(path, root="params.dense"), {"kernel": np.ones(2)})


def test_torch_load_s_keywords_are_explained():
    with pytest.raises(TypeError, match="Leave it out"):
        ts.load("a.pt", map_location="cpu")
