"""Array data that a format keeps outside its tensors is listed, or else reported and compared."""

import base64
import hashlib
import io
import pickle

import djl_files as djl
import h5py
import msgpack
import numpy as np
import pytest
import torch
from onnx import helper, numpy_helper
from oracles import assert_holds, random_array

import tensorsmith as ts

WEIGHT, EXTRA, LONG = random_array((2, 3)), random_array(5, seed=1), random_array((20, 30), seed=2)


def written(save, *arguments, **options):
    save(stream := io.BytesIO(), *arguments, **options)
    return stream.getvalue()


def hdf5(**attributes):
    with h5py.File(stream := io.BytesIO(), "w") as file:
        file["g/w"] = WEIGHT
        file["g"].attrs.update(attributes)
    return stream.getvalue()


def onnx(operator, domain, **attributes):
    node = helper.make_node(operator, [], ["y"], domain=domain, **attributes)
    graph = helper.make_graph([node], "graph", [], [], [numpy_helper.from_array(WEIGHT, "w")])
    return helper.make_model(graph).SerializeToString()


def burn(**values):
    weight = {"bytes": WEIGHT.tobytes(), "shape": [2, 3], "dtype": "F32"}
    return msgpack.packb({"metadata": {"float": "f32"}, "item": {"w": weight, **values}})


FILES = {
    "after an npy": lambda extra: written(np.save, WEIGHT) + extra.tobytes(),
    "an earlier npz": lambda extra: written(np.savez, w=extra) + written(np.savez, w=WEIGHT),
    "after an npz": lambda extra: written(np.savez, w=WEIGHT) + written(np.save, extra),
    "hdf5 numbers": lambda extra: hdf5(bias=extra),
    "hdf5 complex numbers": lambda extra: hdf5(bias=extra * 1j),
    "hdf5 opaque bytes": lambda extra: hdf5(bias=np.void(extra.tobytes() * 9)),
    "hdf5 under a link's name": lambda extra: hdf5(w=np.tile(extra, 20)),
    "onnx tensor": lambda extra: onnx("Custom", "mine", bias=numpy_helper.from_array(extra)),
    "onnx floats": lambda extra: onnx("Custom", "mine", bias=extra.tolist()),
    "onnx bytes": lambda extra: onnx("EPContext", "com.microsoft", cache=extra.tobytes() * 100),
    "base64": lambda extra: pickled(ema=base64.encodebytes(extra.tobytes() * 100).decode()),
    "latin-1": lambda extra: pickled(ema=(extra.tobytes() + bytes(2000)).decode("latin-1")),
    "an image": lambda extra: pickled(image={"data": extra.tobytes(), "shape": (5,), "dtype": "float32", "mode": "F"}),
    "a vocabulary": lambda extra: pickled(tokens=[b"\xff%d" % n for n in range(2000)] + [extra.tobytes()]),
    "burn bytes": lambda extra: burn(packed=extra.tobytes()),
    "after a burn record": lambda extra: burn() + extra.tobytes(),
    "after a burnpack": lambda extra: ts.encode({"w": WEIGHT}, "burnpack") + extra.tobytes(),
    "after an ndlist": lambda extra: djl.ndlist(djl.record(WEIGHT)) + extra.tobytes(),
}


@pytest.mark.parametrize("kind", FILES)
def test_it_is_reported_and_compared(kind):
    one, same, other = (ts.decode(FILES[kind](extra)) for extra in (EXTRA, EXTRA, EXTRA + 1))
    assert len(one) == 1
    assert one.origin.notes
    assert ts.diff(one, same).equal
    report = ts.diff(one, other)
    assert (report.equal, len(report.tensors) < 5) == (False, True)
    assert not report.left_out or kind == "hdf5 complex numbers"  # which have no text either


def test_a_long_hdf5_attribute_is_a_tensor(file):
    path = file(hdf5(table=LONG.astype(">f4"), shape=[2, 3]))
    assert_holds(path, {"g/w": WEIGHT, "g/table": LONG})
    assert ts.open(path).metadata == {"g/shape": "[2, 3]"}


def test_a_classical_onnx_model_s_attributes_are_tensors(file):
    data = onnx("LinearClassifier", "ai.onnx.ml", coefficients=EXTRA.tolist(), classlabels_ints=[4, -7], multi_class=1)
    assert_holds(file(data), {"w": WEIGHT, "y/coefficients": EXTRA, "y/classlabels_ints": np.int64([4, -7])})


def test_a_standard_onnx_operator_s_settings_are_no_arrays():
    assert ts.decode(onnx("LSTM", "", activation_alpha=[0.5], strides=[1, 2])).origin.notes == ()


def test_a_djl_array_that_is_no_parameter(file):
    body = djl.parameter("weight", WEIGHT) + b"\1" + djl.record(EXTRA) + djl.parameter("bias", LONG)
    assert_holds(file(djl.model(body)), {"0.weight": WEIGHT, "arr_0": EXTRA, "1.bias": LONG})


def pickled(**values):
    return pickle.dumps({"w": WEIGHT, **values})


SETTINGS = {
    "an hdf5 version": lambda number: hdf5(version=[1, number]),
    "a digest": lambda number: pickled(data_sha256=hashlib.sha256(bytes(number)).digest()),
    "prose": lambda number: pickled(card=f"A model of {number} layers.\n" * 100),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_setting_is_only_metadata(kind):
    report = ts.diff(*(ts.decode(SETTINGS[kind](number)) for number in range(2)))
    assert (report.equal, len(report.metadata), report.left_out) == (True, 1, ())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(("extra", "is_equal"), [("config.txt", True), ("table.bin", False)])
def test_torchscript_s_extra_files_are_compared_unless_they_are_text(tmp_path, extra, is_equal):
    module = torch.jit.script(torch.nn.Linear(2, 2))
    for name, content in (("best", "1"), ("copy", "1"), ("last", "2")):
        torch.jit.save(module, tmp_path / name, {extra: content})
    assert ts.diff(tmp_path / "best", tmp_path / "copy").equal
    assert ts.diff(tmp_path / "best", tmp_path / "last").equal == is_equal
