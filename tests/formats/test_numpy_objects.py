"""Arrays of objects, which NumPy pickles, in its own files and in any other pickle."""

import io
import pickle
import struct
import zipfile

import numpy as np
import pytest
from oracles import assert_holds, random_array
from pickled_files import boxed, write_pickled_npy, write_pickled_npz

import tensorsmith as ts

SMALL, LARGE = random_array((2, 3)), np.asfortranarray(random_array((30, 40), ">f8", seed=1))
every_npz = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


@pytest.fixture
def npy(tmp_path):
    return tmp_path / "a.npy"


@pytest.fixture
def npz(tmp_path):
    return tmp_path / "a.npz"


def npy_bytes(value):
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


def grid(shape, order="C"):
    array = np.empty(shape, object, order)
    for number, index in enumerate(np.ndindex(shape)):
        array[index] = np.arange(number + 1)
    return array


@pytest.mark.parametrize("write", [write_pickled_npy, write_pickled_npz])
def test_an_array_without_axes_adds_no_name(tmp_path, write):
    arrays = {"a.b": SMALL, "c": LARGE}
    assert_holds(write(tmp_path, arrays), arrays)


def test_plain_values_are_metadata(npy):
    np.save(npy, {"layer": [SMALL, LARGE], "epoch": 3, "best": np.float32(0.5), "format": "mine"})
    assert_holds(npy, {"layer.0": SMALL, "layer.1": LARGE})
    with ts.open(npy) as checkpoint:
        assert checkpoint.metadata == {"epoch": "3", "best": "0.5", "format.original": "mine"}
        assert (checkpoint.format, checkpoint.origin.notes) == ("npy", ())


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 1, 3), (0, 2), (2, 0)])
@pytest.mark.parametrize("encode", [npy_bytes, pickle.dumps])
def test_objects_are_named_by_their_indexes(npy, encode, shape, order):
    npy.write_bytes(encode(array := grid(shape, order)))
    assert_holds(npy, {".".join(map(str, index)): each for index, each in np.ndenumerate(array)})


def test_fields_that_hold_objects(npy):
    np.save(npy, np.array([(7, SMALL), (8, LARGE)], [("id", "i4"), ("w", "O")]))
    assert_holds(npy, {"0.w": SMALL, "1.w": LARGE})
    assert ts.open(npy).metadata == {"0.id": "7", "1.id": "8"}


def test_a_dict_from_python_2(npy):
    """As in vgg16.npy: names and data are both `str`, and NumPy's modules have their old names."""

    def string(data):
        return b"T" + struct.pack("<I", len(data)) + data

    def array(shape, code, order, flags, data):
        start = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        dtype = b"cnumpy\ndtype\nU\2%sK\0K\1\x87R(K\3U\1%sNNN%sK%ctb" % (code, order, b"J\xff\xff\xff\xff" * 2, flags)
        return start + b"(K\1(%st%s\x89%stb" % (b"".join(b"K%c" % length for length in shape), dtype, data)

    layer = [random_array((30, 40)), SMALL]
    arrays = b"".join(array(each.shape, b"f4", b"<", 0, string(each.tobytes())) for each in layer)
    header = b"{'descr': '|O', 'fortran_order': False, 'shape': (), }".ljust(69) + b"\n"
    content = array((), b"O8", b"|", 63, b"]}" + string(b"conv1") + b"](" + arrays + b"esa")
    npy.write_bytes(b"\x93NUMPY\1\0F\0" + header + b"\x80\2" + content + b".")
    theirs = np.load(npy, allow_pickle=True, encoding="latin1").item()
    assert_holds(npy, {f"conv1.{number}": each for number, each in enumerate(theirs["conv1"])})


@pytest.mark.usefixtures("tiny_chunks")
@every_npz
def test_members_are_prefixes(npz, tmp_path, save):
    save(npz, w=SMALL, state={"w": LARGE, "tied": LARGE, "step": 2}, ragged=grid((2,)), nothing=None)
    expected = {"w": SMALL, "state.w": LARGE, "state.tied": LARGE, "ragged.0": np.arange(1), "ragged.1": np.arange(2)}
    ts.convert(npz, tmp_path / "out.safetensors", verify=True)
    assert_holds(tmp_path / "out.safetensors", expected)
    with ts.open(npz, root="state") as checkpoint:
        assert (checkpoint.ties, checkpoint.metadata) == ([["w", "tied"]], {"step": "2"})
    assert ts.open(npz).metadata == {"state.step": "2", "nothing": "None"}


def test_arrays_appended_to_objects(npy):
    npy.write_bytes(npy_bytes({"w": SMALL}) + npy_bytes(LARGE) + npy_bytes({"w": LARGE}))
    assert_holds(npy, {"w": SMALL, "tensor_1": LARGE, "tensor_2.w": LARGE})
    npy.write_bytes(npy_bytes(SMALL) + npy_bytes({"w": LARGE}))
    assert_holds(npy, {"tensor": SMALL, "tensor_1.w": LARGE})


@pytest.mark.parametrize("fault", ["none", "strings", "cut", "limit"])
def test_excluding_a_member_by_its_name_lets_the_rest_be_converted(npz, tmp_path, monkeypatch, fault):
    values = {"strings": np.array(["a"]), "limit": list(range(5000))}
    member = npy_bytes({"value": values.get(fault, 1)})
    with zipfile.ZipFile(npz, "w") as archive:
        archive.writestr("w.npy", npy_bytes(SMALL))
        archive.writestr("meta.npy", member[:-9] if fault == "cut" else member)
    monkeypatch.setenv("TENSORSMITH_MAX_STEPS", "4000")
    if cause := {"strings": "'meta.value'.*not a type of number", "cut": "truncated", "limit": "MAX_STEPS"}.get(fault):
        with pytest.raises(ts.TensorsmithError, match=f"'meta' can't be read.*{cause}.*--exclude"):
            ts.convert(npz, tmp_path / "out.safetensors")
    assert ts.convert(npz, tmp_path / "out.safetensors", exclude="meta").tensors == ("w",)


@pytest.mark.parametrize(("variable", "limit"), [("STEPS", "4000"), ("ENTRIES", "60"), ("HEADER_BYTES", "4000")])
def test_the_members_share_their_limits(npz, tmp_path, monkeypatch, variable, limit):
    monkeypatch.setenv(f"TENSORSMITH_MAX_{variable}", limit)
    members = {f"m{number}": grid((20,)) for number in range(9)}
    np.savez(npz, m0=members["m0"])
    assert len(ts.convert(npz, tmp_path / "one.safetensors").tensors) == 20
    np.savez(npz, **members)
    with pytest.raises(ts.TensorsmithError, match=f"MAX_{variable}"):
        ts.convert(npz, tmp_path / "all.safetensors")


def test_files_in_files_count_towards_one_depth(npy, tmp_path):
    npy.write_bytes(data := npy_bytes({"in": npy_bytes({"w": SMALL})}))
    assert_holds(npy, {"in.w": SMALL})
    for _ in range(10):
        data = npy_bytes({"in": data})
    npy.write_bytes(data)
    with pytest.raises(ts.TensorsmithError, match="MAX_NESTING"):
        ts.convert(npy, tmp_path / "out.safetensors")


def test_a_flipped_bit_in_a_plain_value_fails_the_checksum(npz):
    np.savez(npz, meta=boxed(["adam", *list(range(1000))]))
    npz.write_bytes(npz.read_bytes().replace(b"adam", b"adan"))
    with pytest.raises(ts.TensorsmithError, match="CRC"):
        ts.open(npz)


@every_npz
def test_a_large_pickle_is_streamed(npz, peak_mebibytes, save):
    save(npz, state={"w": np.zeros(40_000_000, "f4")})
    assert peak_mebibytes("convert", "a.npz", "out.safetensors") < 150
