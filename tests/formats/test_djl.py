"""DJL's formats, against bytes that are put together here with struct."""

import struct

import numpy as np
import pytest
from djl_files import header, model, ndlist, parameter, record, shape, utf
from oracles import assert_holds, assert_same, random_array

import tensorsmith as ts
from tensorsmith.errors import ArgumentError, FormatError

A, B = random_array((2, 3)), random_array(4, "int64")


@pytest.mark.parametrize(("version", "order"), [(1, "<"), (2, "<"), (3, "<"), (3, ">")])
def test_versions_and_byte_orders(file, version, order):
    path = file(ndlist(record(A, "w", version, order), record(B, None, version, order)))
    assert_holds(path, {"w" if version > 1 else "arr_0": A, "arr_1": B})


def test_a_bare_array(file):
    assert_holds(file(record(A)), {"arr_0": A})


def test_only_four_zeros_are_the_empty_list(file, tmp_path):
    assert_holds(file(bytes(4)), {})
    ts.save({}, tmp_path / "out.ndlist")
    assert (tmp_path / "out.ndlist").read_bytes() == bytes(4)
    for data in (bytes(3), bytes(5), bytes(4096), bytes(4) + record(A)):
        with pytest.raises(FormatError):
            ts.open(file(data))


def test_every_truncation_is_refused(file):
    whole = ndlist(record(A, "w"), record(B))
    for length in range(len(whole)):
        with pytest.raises(FormatError):
            ts.open(file(whole[:length]))


def test_repeated_names_all_stay(file):
    path = file(ndlist(record(A), record(B, "w"), record(A + 1, "w"), record(B + 1, "arr_0"), record(A + 2, "w#2")))
    assert_holds(path, {"arr_0#0": A, "w": B, "w#2#2": A + 1, "arr_0": B + 1, "w#2": A + 2})


def test_what_is_passed_over_is_reported(file, tmp_path):
    path = file(ndlist(record(A, "w", letters="NC"), record(B, "w")) + b"end")
    left_out = " ".join(ts.convert(path, tmp_path / "out.ndlist").left_out)
    assert all(phrase in left_out for phrase in ("axis letters of 'w'", "repeated name of 'w#1'", "after the last"))


def test_strings_are_listed(file, cli):
    strings = header("words", "STRING", (2,)) + struct.pack(">i", 2) + utf("one") + utf("three")
    with ts.open(path := file(ndlist(strings, record(A, "w")))) as checkpoint:
        assert (checkpoint["words"].dtype.kind, checkpoint["words"].shape) == ("opaque", (2,))
        assert_same(checkpoint["w"], A)
    assert cli("convert", path, "out.ndlist").is_error("'words'", "strings", "--exclude")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (ndlist(header("w", "FLOAT32", (2,)) + b"<" + struct.pack(">i", 4) + bytes(4)), "'w'.*need 8 bytes"),
        (ndlist(record(A, "w"))[:-1], "truncated.*'w'"),
        (ndlist(record(A, version=4)), "version 4"),
        (struct.pack(">i", -1) + record(A), "negative"),
        (ndlist(record(A)) + record(B), "more arrays"),
        (struct.pack("<3QI", 0x112, 0, 1, 0xF993FACA), "MXNet"),
        (model(b"\1" + parameter("weight", A))[:-1], "truncated.*'weight'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_refusals(file, data, cause):
    with pytest.raises(FormatError, match=cause):
        ts.open(file(data))


@pytest.mark.parametrize("version", [0, 1, 3])
def test_a_model(file, version):
    decoy = np.frombuffer(parameter("decoy", A), np.uint8)
    body = b"\3" + shape((0x5001,)) + parameter("weight", decoy, version) + b"\0N\4" + parameter("weight", B, version)
    assert_holds(path := file(model(body)), {"0.weight": decoy, "1.weight": B})
    assert ts.open(path).metadata.items() >= {("Epoch", "7"), ("model.name", "mlp"), ("model.inputs.data0", "[-1, 3]")}


def test_a_parameter_is_found_across_blocks_of_the_search(file):
    for gap in range(8185, 8195):
        assert_holds(file(model(b"x" * gap + parameter("bias", B))), {"0.bias": B})


def test_embedded_torchscript_is_listed(file, cli):
    path = file(model(b"\1" + bytes(8) + b"PK\3\4" + bytes(40) + b"PK\3\4" + parameter("bias", B)))
    assert cli("convert", path, "out.ndlist").is_error("TorchScript")
    assert_holds(path, {"0.bias": B}, exclude="torchscript")


def test_written_bytes(tmp_path):
    scalar, flags = np.array(2.5, "float16"), np.array([True, False])
    tensors = {"arr_0": A.T, "arr_5": scalar, "ü\0\U0001f642": flags, "arr_3": A[:0]}
    ts.save(tensors, path := tmp_path / "out.ndlist")
    java_name = b"\xc3\xbc" + b"\xc0\x80" + b"\xed\xa0\xbd\xed\xb9\x82"
    assert path.read_bytes() == ndlist(record(A.T), record(scalar, "arr_5"), record(flags, java_name), record(A[:0]))
    assert_holds(path, tensors)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"big": np.broadcast_to(np.uint8(0), 2**31)}, "2 GiB.*'big'"),
        ({"\0" * 2**15: A}, "65,535 bytes"),
        ({chr(0xD83D) + chr(0xDE42): A}, "surrogates"),
        ({"w": A.astype("complex128")}, "complex128"),
    ],
)
def test_the_plan_refuses(tmp_path, tensors, cause):
    with pytest.raises(ArgumentError, match=cause):
        ts.save(tensors, tmp_path / "out.ndlist", dry_run=True)
