"""NumPy's files are read as NumPy reads them, and NumPy reads ours."""

import io
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
from oracles import assert_holds, assert_same, random_array

import tensorsmith as ts
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.storage import zip_layout

CODES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
ARRAYS = {code: random_array((2, 3, 4), code) for code in CODES} | {
    "scalar": np.array(2.5),
    "empty": np.zeros((3, 0), "i2"),
    "fortran": np.asfortranarray(random_array((3, 4, 5))),
    "big-endian": np.asfortranarray(random_array((3, 4), ">f8") + 1j).astype(">c16"),
    "größe/a.b": random_array(5000),
}
NOT_NUMBERS = {
    "strings": np.array(["ab", "c"]),
    "byte strings": np.array([b"abc"]),
    "structured": np.zeros(3, np.dtype([("é🙂", "i1"), ("b", [("c", "U2")], (2, 3)), ("d", "f8")], align=True)),
    "void": np.zeros(2, "V5"),
    "dates": np.zeros(2, "M8[ns]"),
    "bfloat16": np.zeros(4, ml_dtypes.bfloat16),
}


def npy_bytes(array, version=None):
    np.lib.format.write_array(file := io.BytesIO(), array, version)
    return file.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode() + data


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.fixture
def npy(tmp_path):
    return tmp_path / "a.npy"


@pytest.fixture
def npz(tmp_path):
    return tmp_path / "a.npz"


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_reads_npy(npy, version):
    for array in ARRAYS.values():
        npy.write_bytes(npy_bytes(array, version))
        assert_holds(npy, {"tensor": array})


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_reads_npz(npz, save):
    save(npz, **ARRAYS)
    assert_holds(npz, ARRAYS)


def test_reads_a_python_2_header(npy):
    array = random_array((2, 3))
    npy.write_bytes(with_header("{'descr': u'<f4', 'fortran_order': False, 'shape': (2L, 3L), }\n", array.tobytes()))
    assert_holds(npy, {"tensor": array})


@pytest.mark.parametrize(
    "text",
    [
        "print(1)",
        "[]",
        "(" * 5000,
        "{'descr': '<f4', 'shape': ()}",
        "{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}",
        "{'descr': [1], 'fortran_order': False, 'shape': ()}",
    ],
    ids=lambda text: text[:50],
)
def test_a_bad_header_is_refused(npy, text):
    npy.write_bytes(with_header(text, bytes(8)))
    with pytest.raises(FormatError, match=r"a\.npy.*damaged"):
        ts.open(npy)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("cause", NOT_NUMBERS)
def test_what_is_not_numbers_is_listed_and_stepped_over(npy, cause):
    npy.write_bytes(npy_bytes(NOT_NUMBERS[cause]) + npy_bytes(ARRAYS["f4"]))
    with ts.open(npy) as checkpoint:
        assert (checkpoint["tensor"].dtype.kind, checkpoint["tensor"].shape) == ("opaque", NOT_NUMBERS[cause].shape)
        with pytest.raises(FormatError, match=cause):
            checkpoint["tensor"].tobytes()
        assert_same(checkpoint["tensor_1"], ARRAYS["f4"])


def test_a_pickle_runs_no_code(npy, npz, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    npy.write_bytes(npy_bytes(np.array([Trap()])) + npy_bytes(ARRAYS["f4"]))
    ts.convert(npy, npz)
    assert_holds(npz, {"tensor_1": ARRAYS["f4"]})
    assert [name.rpartition(".")[2] for name in ts.inspect(npy)["foreign_classes"]] == ["open"]
    assert not (tmp_path / "sprung").exists()


def test_what_follows_an_array_never_vanishes(npy, npz):
    whole = b"".join(npy_bytes(ARRAYS[code]) for code in ("i1", "f8", "u2"))
    npy.write_bytes(whole + b"junk")
    assert "after 'tensor_2'" in ts.convert(npy, npz).left_out[0]
    assert_holds(npz, {"tensor": ARRAYS["i1"], "tensor_1": ARRAYS["f8"], "tensor_2": ARRAYS["u2"]})
    for lost in (1, 100):
        npy.write_bytes(whole[:-lost])
        with pytest.raises(FormatError, match=r"'tensor_2'.*truncated"):
            ts.open(npy)


def test_other_members_are_reported_and_damaged_ones_can_be_excluded(npz):
    data = npy_bytes(ARRAYS["f4"])
    write_zip(npz, {"a.npy": data, "bare": data, "d/": "", "read.me": "hi", "__MACOSX/._a.npy": "x", "bad.npy": "?"})
    with pytest.raises(FormatError, match=r"'bad'.*--exclude"):
        ts.open(npz)
    with ts.open(npz, exclude="bad") as checkpoint:
        assert list(checkpoint) == ["a", "bare"]
        assert checkpoint.origin.notes[0] == "what the zip holds besides arrays: 'read.me', '__MACOSX/._a.npy'"


@pytest.mark.parametrize("length", [2, 5000])
def test_a_flipped_bit_fails_the_checksum(npz, npy, length):
    np.savez(npz, a=(array := random_array(length)))
    data = bytearray(npz.read_bytes())
    data[data.index(array.tobytes())] ^= 1
    npz.write_bytes(data)
    with pytest.raises(FormatError, match="CRC"):
        ts.convert(npz, npy)


def test_an_empty_npz(npz):
    np.savez(npz)
    theirs = npz.read_bytes()
    assert_holds(npz, {})
    ts.save({}, npz, force=True)
    assert npz.read_bytes() == theirs


def test_numpy_reads_our_npy(npy):
    for array in ARRAYS.values():
        ts.save({"w": array}, npy, force=True)
        assert_same(ts.asarray(np.load(npy)), array)


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize(
    "thresholds", [{}, {"_ZIP64_FROM_BYTES": 0}, {"_ZIP64_FROM_BYTES": 1000}, {"_ZIP64_FROM_COUNT": 3}], ids=str
)
def test_numpy_reads_our_npz(npz, monkeypatch, thresholds):
    for name, value in thresholds.items():
        monkeypatch.setattr(zip_layout, name, value)
    ts.save(ARRAYS, npz, verify=True)
    assert (b"PK\6\6" in npz.read_bytes()[-100:]) == bool(thresholds)
    with np.load(npz) as theirs, ts.open(npz) as ours:
        assert theirs.zip.testzip() is None
        assert list(theirs) == list(ARRAYS)
        for name, array in ARRAYS.items():
            assert_same(ts.asarray(theirs[name]), array)
            assert ours[name].location.data_start % 64 == 0


@pytest.mark.parametrize(
    "name", ["nul\0", "a\\b", "lone\ud800", "é" * 33000, "a.npy"], ids=lambda name: ascii(name[:8])
)
def test_names_that_numpy_would_not_give_back_are_refused(npz, name):
    with pytest.raises(ArgumentError, match="--rename"):
        ts.save({"a": np.zeros(1), name: np.ones(1)}, npz)
    assert not npz.exists()


def test_dtypes_that_numpy_lacks_are_refused(npy, npz):
    for path in (npy, npz):
        with pytest.raises(ArgumentError, match=r"no bfloat16.*'w'.*--dtype"):
            ts.save({"w": NOT_NUMBERS["bfloat16"]}, path)


def test_converting_does_not_import_numpy(npy, npz):
    np.save(npy, ARRAYS["fortran"])
    script = "import sys, tensorsmith as ts; ts.convert(*sys.argv[1:], verify=True); sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, npy, npz], check=True)
