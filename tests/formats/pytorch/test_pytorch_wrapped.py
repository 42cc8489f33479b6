"""Arrays inside bytes values, other libraries' reducers and appended pickles. None may vanish without a word."""

import argparse
import array
import collections
import datetime
import io
import pickle
import sys
import types
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from oracles import assert_holds, random_array

import tensorsmith as ts

SMALL, LARGE = random_array((2, 3)), random_array((30, 40), seed=1)
every_protocol = pytest.mark.parametrize("protocol", [0, 2, 3, 4, 5])


@pytest.fixture
def dump(tmp_path):
    def dump(content, protocol=4, name="model.pkl"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, protocol))
        return tmp_path / name

    return dump


@pytest.fixture
def call(monkeypatch):
    """Makes an object that pickles as a call of a function in a library that isn't installed."""

    class Call:
        def __init__(self, reduced):
            self.reduced = reduced

        def __reduce__(self):
            return self.reduced

    def call(path, *arguments, state=None):
        module, _, name = path.rpartition(".")
        parts = module.split(".")
        for package in (".".join(parts[: n + 1]) for n in range(len(parts))):
            if package not in sys.modules:
                monkeypatch.setitem(sys.modules, package, types.ModuleType(package))
        if not hasattr(sys.modules[module], name):
            monkeypatch.setattr(sys.modules[module], name, type(name, (), {"__module__": module}), raising=False)
        return Call((getattr(sys.modules[module], name), arguments, state))

    return call


def written(save):
    save(stream := io.BytesIO())
    return stream.getvalue()


def torch_saved(content, **options):
    return written(lambda stream: torch.save(content, stream, **options))


def as_torch(state):
    return {name: torch.from_numpy(each) for name, each in state.items()}


def as_hdf5(state):
    with h5py.File(stream := io.BytesIO(), "w") as file:
        for name, each in state.items():
            file.create_dataset(name, data=each, compression="gzip")
    return stream.getvalue()


def left_out(path):
    return "; ".join(ts.inspect(path)["left_out"])


PICKLERS = {
    "pickle": pickle.dumps,
    "pickle 0": lambda state: pickle.dumps(state, 0),
    "pickle of tensors": lambda state: pickle.dumps(as_torch(state), 2),
    "zip": lambda state: torch_saved(as_torch(state)),
    "legacy": lambda state: torch_saved(as_torch(state), _use_new_zipfile_serialization=False),
}
WRITERS = PICKLERS | {
    "safetensors": safetensors.numpy.save,
    "npz": lambda state: written(lambda stream: np.savez_compressed(stream, **state)),
    "hdf5": as_hdf5,
}


@every_protocol
@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_in_a_bytes_value(dump, writer, protocol):
    short, long = WRITERS[writer]({"w": SMALL}), WRITERS[writer]({"w": LARGE})
    content = {"short": short, "long": long, "mutable": bytearray(long), "twice": pickle.dumps({"in": long}, protocol)}
    expected = {"short.w": SMALL, "long.w": LARGE, "mutable.w": LARGE, "twice.in.w": LARGE}
    if protocol:
        content["stream"], expected["stream.0.w"] = io.BytesIO(long), LARGE
    assert_holds(path := dump(content, protocol), expected)
    assert not left_out(path)


def test_an_npy_in_a_torch_file_takes_the_name_of_its_value(dump):
    content = {"array": written(lambda stream: np.save(stream, LARGE.T)), "w": torch.from_numpy(SMALL)}
    assert_holds(dump(torch_saved(content)), {"array": LARGE.T, "w": SMALL})


def test_an_inner_pickle_s_classes_are_listed(dump):
    inner = pickle.dumps(argparse.Namespace(w=SMALL))
    assert ts.inspect(dump({"inner": inner}))["foreign_classes"] == ["argparse.Namespace"]


def test_files_in_files_are_bounded(dump, monkeypatch):
    content = {"w": SMALL}
    for _ in range(11):
        content = {"in": pickle.dumps(content)}
    with pytest.raises(ts.TensorsmithError, match="MAX_NESTING"):
        ts.open(dump(content))
    texts = {n: pickle.dumps([f"{n} {each} " * 100 for each in range(50)]) for n in range(10)}
    for variable, limit in (("MAX_HEADER_BYTES", "100000"), ("MAX_STEPS", "1500")):
        with monkeypatch.context() as patch:
            patch.setenv(f"TENSORSMITH_{variable}", limit)
            ts.open(dump({0: texts[0]}))
            with pytest.raises(ts.TensorsmithError, match=variable):
                ts.open(dump(texts))


def test_a_large_file_in_a_bytes_value_is_streamed(dump, peak_mebibytes):
    dump(torch_saved({"inner": torch_saved({"w": torch.zeros(40_000_000)})}))
    assert peak_mebibytes("convert", "model.pkl", "out.safetensors") < 150


@every_protocol
def test_bytes_that_we_cant_decode_are_reported_and_compared(dump, tmp_path, protocol):
    def content(changed=None):
        values = {"short": SMALL.tobytes(), "long": LARGE.tobytes(), "cut": pickle.dumps(LARGE)[:-9]}
        values |= {name: values[name][:-1] + b"\x81" for name in values if name == changed}
        return {"w": SMALL, "word": b"adam", "day": datetime.date(2020, 1, 2 if changed else 1), **values}

    path = dump(content(), protocol)
    result = ts.convert(path, tmp_path / "out.safetensors")
    assert result.tensors == ("w",)
    assert "binary values 'short', 'long', 'cut' (" in result.left_out[0]
    assert {"word": "b'adam'", "short": repr(SMALL.tobytes())}.items() <= ts.open(path).metadata.items()
    assert pickle.loads(pickle.dumps(result)) == result
    assert ts.diff(path, tmp_path / "out.safetensors").equal
    assert ts.diff(path, dump(content(), 5, "same.pkl")).equal
    for name in ("short", "long", "cut"):
        report = ts.diff(path, dump(content(name), protocol, "other.pkl"))
        assert [each.name for each in report.tensors if each.differs] == [name]


def test_a_python_2_string_of_data_is_reported(dump):
    path = dump(b"\x80\2}(U\4dataU\x18" + SMALL.tobytes() + b"U\4textU\2\xc3\xa9u.")
    assert "values 'data' (24 B)" in left_out(path)


def test_an_array_in_a_key_is_reported(dump, call):
    assert "1 tensor with no name" in left_out(dump({"w": SMALL, call("library.Key", state={"w": LARGE}): 1}))


def test_a_zip_s_extra_members_are_reported(dump):
    path = dump(torch_saved({"w": torch.ones(1)}))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("archive/mean.bin", SMALL.tobytes())
    assert left_out(path).endswith("besides the saved object: 'archive/mean.bin'")


@pytest.mark.parametrize("first", PICKLERS)
@pytest.mark.parametrize("second", PICKLERS)
def test_appended_objects(dump, first, second):
    path = dump(PICKLERS[first]({"w": SMALL}) + PICKLERS[second]({"w": LARGE}))
    if first == second == "zip":
        assert_holds(path, {"object_0.w": SMALL, "w": LARGE})
    else:
        assert_holds(path, {"w": SMALL, "object_1.w": LARGE})
    assert not left_out(path)


@every_protocol
def test_one_pickler_that_dumps_again_and_again(dump, protocol):
    pickler = pickle.Pickler(stream := io.BytesIO(), protocol)
    for content in ({"w": SMALL}, {"w": LARGE, "epoch": 2}, LARGE + 1):
        pickler.dump(content)
    assert_holds(path := dump(stream.getvalue()), {"w": SMALL, "object_1.w": LARGE, "tensor_2": LARGE + 1})
    assert ts.open(path).metadata == {"object_1.epoch": "2"}


def test_what_follows_a_pickle_is_refused_if_cut_and_reported_if_unknown(dump):
    first = pickle.dumps({"w": SMALL})
    with pytest.raises(ts.TensorsmithError, match=r"'object_1'.*appended.*truncated.*--exclude"):
        ts.open(path := dump(first + pickle.dumps(LARGE)[:-100]))
    assert_holds(path, {"w": SMALL}, exclude="object_1")
    path = dump(first + SMALL.tobytes())
    assert "24 B of the file that is not part" in left_out(path)
    assert not ts.diff(path, dump(first + (SMALL + 1).tobytes(), name="other.pkl")).equal


@every_protocol
def test_jax_arrays(dump, call, protocol):
    state = {"small": SMALL, "half": LARGE.astype(ml_dtypes.bfloat16), "scalar": np.array(3, "u4")}
    content = {name: call("jax._src.array._reconstruct_array", *each.__reduce__(), {}) for name, each in state.items()}
    content["renamed"] = call("library.rebuild", *LARGE.T.__reduce__())
    assert_holds(dump(content, protocol), state | {"renamed.2": LARGE.T})


class WithUnit(np.ndarray):
    def __reduce__(self):
        function, arguments, state = super().__reduce__()
        return function, arguments, self.wrap(state)


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda state: (*state, SMALL), ("w", "w.0")),
        (lambda state: (SMALL, *state), ("w", "w.0")),
        (lambda state: (state, {"unit": SMALL}), ("w", "w.unit")),
        (lambda state: {"array": state, "unit": SMALL}, ("w.array", "w.unit")),
    ],
)
def test_numpy_subclasses(dump, wrap, names):
    subclassed = LARGE.view(WithUnit)
    subclassed.wrap = wrap
    assert_holds(dump({"w": subclassed}), dict(zip(names, (LARGE, SMALL), strict=True)))


@every_protocol
def test_arrays_of_the_standard_library(dump, protocol):
    content = {code: array.array(code, range(120)) for code in "bBhHiIqQfd"}
    assert_holds(dump(content, protocol), {code: np.asarray(each) for code, each in content.items()})


@every_protocol
def test_raw_bytes_with_a_shape_and_a_dtype(dump, call, protocol):
    content = {
        "call": call("library.rebuild", LARGE.tobytes(), LARGE.shape, "float32"),
        "big": call("library.rebuild", np.dtype(">f4"), [2, 3], bytearray(SMALL.astype(">f4").tobytes())),
        "state": call("library.Array", state={"shape": (2, 3), "dtype": torch.float32, "data": SMALL.tobytes()}),
        "plain": {"name": "n", "data": SMALL.tobytes(), "shape": [2, 3], "dtype": "<f4"},
        "flat": call("numpy.frombuffer", SMALL.tobytes(), SMALL.dtype),
    }
    expected = {"call": LARGE, "big": SMALL, "state": SMALL, "plain": SMALL, "flat": SMALL.ravel()}
    assert_holds(path := dump(content, protocol), expected)
    assert (ts.open(path).metadata, left_out(path)) == ({"plain.name": "n"}, "")


def test_raw_bytes_whose_order_is_in_doubt_are_refused(dump, call, tmp_path):
    path = dump({"w": SMALL, "odd": call("library.rebuild", LARGE.tobytes("F"), LARGE.shape, "float32", "F")})
    for job in (lambda: ts.convert(path, tmp_path / "out.npz"), lambda: ts.diff(path, path)):
        with pytest.raises(ts.TensorsmithError, match=r"'odd\.0'.*raw bytes.*--exclude"):
            job()
    assert ts.convert(path, tmp_path / "out.npz", exclude="odd.0").tensors == ("w",)


def test_paddle(dump, call):
    half = LARGE.astype(ml_dtypes.bfloat16)
    bits = half.view("u2")
    state = {"w": bits, "f": SMALL, "pair": ("name", bits), "StructuredToParameterName@@": {"w": "linear_0.w_0"}}
    state |= {"big@@.0": bits.ravel()[:700], "big@@.1": bits.ravel()[700:]}
    state["UnpackBigParamInfor@@"] = {"big": {"OriginShape": bits.shape, "slices": ["big@@.0", "big@@.1"]}}
    assert_holds(dump(state, 2), {"w": half, "f": SMALL, "pair": half, "big": half})
    nested = {"a": call("builtins.tuple", ("name", bits)), "b": call("builtins.eval", "data", {"data": bits})}
    assert_holds(path := dump(nested | {"own": bits}), {"a": half, "b": half, "own": bits})
    assert "builtins.eval" in ts.inspect(path)["foreign_classes"]


def test_stylegan_s_persistent_modules_give_their_state_dict(dump, call):
    def persistent(module):
        state = vars(module) | {"_modules": {name: persistent(each) for name, each in module.named_children()}}
        description = {"type": "class", "module_src": "import torch", "class_name": "Block", "state": state}
        return call("project.torch_utils.persistence._reconstruct_persistent_obj", description)

    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 3)), torch.nn.BatchNorm1d(3))
    assert_holds(dump({"G": persistent(model)}), model.state_dict(), root="G")


def test_dill_s_arrays_keep_their_names(dump, call):
    fortran = np.asfortranarray(LARGE)
    content = {
        "w": call("dill._dill._create_array", *fortran.__reduce__(), None),
        "subclass": call("dill._dill._create_array", *SMALL.__reduce__(), {"scale": LARGE}),
    }
    assert_holds(dump(content), {"w": fortran, "subclass": SMALL, "subclass.scale": LARGE})


def test_dill_s_empty_bytes(dump):
    data = pickle.dumps(np.zeros(0), 2)
    theirs = data.replace(b"c__builtin__\nbytes\n", b"cdill._dill\n_load_type\nX\5\0\0\0bytes\x85R")
    assert theirs != data
    assert_holds(dump(theirs), {"tensor": np.zeros(0)})


@pytest.mark.parametrize("made", ["builtins.dict", "collections.OrderedDict"])
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_a_dict_that_is_made_from_a_mapping(dump, call, made, kind):
    prefix = "0.data." if kind is collections.UserDict else ""
    assert_holds(dump(call(made, kind(w=SMALL, bias=LARGE))), {f"{prefix}w": SMALL, f"{prefix}bias": LARGE})


def test_rare_plain_values_are_no_damage(dump, call):
    content = {
        tuple(range(2000)): "a long key",
        "zeros": call("builtins.bytearray", 5),
        "row": np.array([(1, SMALL)], [("id", "i4"), ("w", "O")])[0],
        "foreign": call("numpy._core.multiarray.scalar", call("library.Quad"), b"1.5"),
    }
    assert_holds(path := dump(content), {"row.w": SMALL})
    assert {"a long key", "5", "b'1.5'"} <= set(ts.open(path).metadata.values())


def test_a_call_in_an_unknown_form_is_named_and_can_be_excluded(dump, call):
    path = dump({"new": call("torch._utils._rebuild_tensor_v2", {"later": "release"}), "w": SMALL})
    with pytest.raises(ts.TensorsmithError, match=r"'new'.*_rebuild_tensor_v2, in a form.*--exclude") as refusal:
        ts.open(path)
    assert "Error" not in str(refusal.value)
    assert_holds(path, {"w": SMALL}, exclude="new")


@pytest.mark.filterwarnings("ignore")
def test_a_packed_tensor_in_a_plain_pickle_is_no_damage(dump):
    packed = torch.quantize_per_tensor(torch.ones(4), 0.1, 0, torch.quint4x2)
    assert "packed quantised" in ts.open(dump(packed))["tensor"].source.problem
