"""Burn's formats, against bytes that are put together here with struct, msgpack and cbor2."""

import gzip
import json
import struct
import sys

import cbor2
import msgpack
import numpy as np
import pytest
from oracles import assert_holds, assert_same, random_array

import tensorsmith as ts
from tensorsmith.errors import ArgumentError, FormatError, MissingExtraError, UnknownFormatError

A, B, FLAGS = random_array((2, 3)), random_array(5, "int16"), np.array([True, False, True])
HALF = "half::binary16::f16"


def spelling(array):
    return f"{array.dtype.kind.upper()}{8 * array.itemsize}"


def new(array, dtype=None):
    return {"bytes": array.tobytes(), "shape": array.shape, "dtype": dtype or spelling(array)}


def old(array):
    return {"value": array.ravel().tolist(), "shape": array.shape}


def param(tensor):
    return {"id": "0123456789abc", "param": tensor}


def record(item, floats="f32", integers="i32"):
    metadata = {"float": floats, "int": integers, "format": "Recorder", "version": "0.18.0", "settings": "Settings"}
    return {"metadata": metadata, "item": item, "_b": None}


def as_json(tree):
    return json.dumps(tree, default=list).encode()


def burnpack(tensors, alignment=256, **others):
    entries, data = {}, b""
    for name, tensor in tensors.items():
        data += bytes(-len(data) % alignment)
        offsets = [len(data), len(data := data + tensor["bytes"])]
        entries[name] = {"dtype": tensor["dtype"], "shape": tensor["shape"], "data_offsets": offsets}
    return framed(cbor2.dumps({"tensors": dict(sorted(entries.items())), **others}), data, alignment)


def framed(index, data, alignment=256):
    start = struct.pack("<IHI", 0x4255524E, 1, len(index)) + index
    return start + bytes(-len(start) % alignment) + data


def packed_record(tensors):
    return msgpack.packb(record(tensors))


encodings = pytest.mark.parametrize("encode", [msgpack.packb, as_json])
containers = pytest.mark.parametrize("build", [burnpack, packed_record, lambda tensors: as_json(record(tensors))])


@pytest.fixture(params=["plain", "gzip"])
def file(request, tmp_path):
    def write(data):
        with (gzip.open if request.param == "gzip" else open)(tmp_path / "input", "wb") as output:
            output.write(data)
        return tmp_path / "input"

    return write


@pytest.mark.parametrize("alignment", [1, 256])
@pytest.mark.parametrize("tensors", [{"z": A, "a": B}, {"only": A}, {}])
def test_both_layouts_of_burnpack(file, alignment, tensors):
    path = file(burnpack({name: new(array) for name, array in tensors.items()}, alignment))
    assert_holds(path, tensors)
    assert list(ts.open(path)) == list(tensors)


def test_burnpack_scalars_are_metadata(file):
    data = burnpack({}, metadata={"step": "text"}, scalars={"step": {"UInt": 3}, "rate": {"Float": 0.5}})
    assert ts.open(file(data)).metadata == {"step": "text", "scalars.step": "3", "rate": "0.5"}


def test_written_bytes(tmp_path):
    ts.save({"z": A.T, "flags": FLAGS, "a": B}, path := tmp_path / "out.bpk", metadata={"y": "1", "x": "2"})
    tensors = {"z": new(A.T), "flags": new(FLAGS, {"Bool": "Native"}), "a": new(B)}
    assert path.read_bytes() == burnpack(tensors, metadata={"x": "2", "y": "1"})


def test_the_plan_keeps_to_what_burn_reads(tmp_path):
    with pytest.raises(ArgumentError, match=r"at most.*'big'"):
        ts.save({"big": np.broadcast_to(np.uint8(0), 11 * 2**30)}, tmp_path / "out.bpk", dry_run=True)


@containers
def test_dtype_variants(file, build):
    bools = {"old": new(FLAGS, "Bool"), "u8": new(FLAGS, {"Bool": "U8"}), "native": new(FLAGS, {"Bool": "Native"})}
    bools["u32"] = new(FLAGS.astype("uint32") * 256, {"Bool": "U32"})
    assert_holds(file(build({**bools, "flex": new(A, "Flex32")})), {**dict.fromkeys(bools, FLAGS), "flex": A})


@containers
def test_quantised_tensors_are_listed(file, build):
    with ts.open(file(build({"q": new(B, {"QFloat": {"level": "Tensor"}}), "w": new(A)}))) as checkpoint:
        assert checkpoint["q"].shape == B.shape
        assert_same(checkpoint["w"], A)
        with pytest.raises(FormatError, match="quantised"):
            checkpoint["q"].tobytes()


@containers
def test_every_truncation_is_refused(file, build):
    whole = build({"w": new(A)})
    for length in range(len(whole)):
        with pytest.raises(FormatError):
            ts.open(file(whole[:length]))


@containers
def test_bytes_must_fit_the_shape(file, build):
    with pytest.raises(FormatError, match=r"'w'.*need 48 bytes"):
        ts.open(file(build({"w": new(A, "F64")})))


@encodings
def test_names_and_metadata(file, encode):
    layer = {"value": {"weight": param(new(A)), "bias": None}, "stride": [None, None]}
    item = {"layers": [layer, {"Norm": {"gamma": param(new(B))}}], "state": new(A), "step": 12, "log": [1] * 70}
    path = file(encode(record(item)))
    assert_holds(path, {"layers.0.value.weight": A, "layers.1.Norm.gamma": B, "state": A})
    metadata = ts.open(path).metadata
    assert metadata["metadata.version"] == "0.18.0"
    plain = {key: value for key, value in metadata.items() if not key.startswith("metadata.")}
    assert plain == {"step": "12", "log": str([1] * 70)}
    assert_holds(file(encode(record(new(A)))), {"tensor": A})


@encodings
def test_the_old_form(file, encode):
    arrays = {"w": random_array((300, 300)), "n": B.astype("int32"), "flags": FLAGS, "empty": A[:0]}
    assert_holds(file(encode(record({name: param(old(array)) for name, array in arrays.items()}))), arrays)
    wide, half, signed = A.astype("float64") / 3, A.astype("float16"), np.array([-1, 2], "int16")
    assert_holds(file(encode(record({"w": old(wide)}, "f64"))), {"w": wide})
    item = {"w": old(half.view("uint16")), "n": old(signed)}
    assert_holds(file(encode(record(item, HALF, "i16"))), {"w": half, "n": signed})


def test_null_becomes_nan_and_is_reported(file, tmp_path):
    path = file(as_json(record({"w": {"value": [1.0, None], "shape": [2]}})))
    assert_holds(path, {"w": np.array([1, np.nan], "float32")})
    assert "infinity" in " ".join(ts.convert(path, tmp_path / "out.bpk").left_out)


def test_the_state_of_0_6(file):
    def named(**values):
        return {"StateNamed": {"values": values}}

    def wrapped(node):
        return named(data=node, id={"ParamId": {"value": "an-id"}})

    short, long = np.array([0.5, -1.25], "float32"), np.array([1 / 3])
    state = named(data=wrapped(named(weight=wrapped({"Data": old(short)}))), bias=wrapped({"Data": old(long)}))
    assert_holds(file(as_json(state)), {"data.weight": short, "bias": long})


ENTRY = cbor2.dumps({"dtype": "U8", "shape": [2], "data_offsets": [0, 2]})


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\3f32\3i32\3Bin\0060.17.0\4Full" + bytes(20), r"bincode.*0\.17\.0.*\.bpk"),
        (b"NRUB\2\0" + bytes(4), "version 2"),
        (framed(b"\xa1gtensors\xa2aa" + ENTRY + b"ab" + ENTRY, bytes(2)), "'b'.*overlaps"),
        (packed_record({"one": new(A), "two": new(B)}).replace(b"two", b"one"), "'one' appears twice"),
        (packed_record({"a.b": new(A), "a": {"b": new(B)}}), "same name"),
        (packed_record({"w": {"value": [1.0], "shape": [2]}}), "'w'.*needs 2 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_refusals(file, data, cause):
    with pytest.raises(FormatError, match=cause):
        ts.open(file(data))


def test_other_json_is_not_claimed(tmp_path):
    (tmp_path / "input").write_bytes(gzip.compress(b'{"metadata": {"author": "x"}, "item": 1}'))
    with pytest.raises(UnknownFormatError, match="this is text"):
        ts.open(tmp_path / "input")


def test_damaged_gzip_is_refused(tmp_path):
    whole = gzip.compress(packed_record({"w": new(A)}))
    for data, cause in ((whole[:-3], "truncated"), (whole[:-8] + bytes(8), "damaged")):
        (tmp_path / "input").write_bytes(data)
        with pytest.raises(FormatError, match=cause):
            ts.open(tmp_path / "input")


def test_only_what_is_loaded_counts_against_the_limit(file, monkeypatch):
    monkeypatch.setenv("TENSORSMITH_MAX_HEADER_BYTES", "1000")
    array = random_array(1000)
    assert_holds(file(packed_record({"w": new(array)})), {"w": array})
    for data in (packed_record({"w": old(array)}), as_json(record({"w": new(array)}))):
        with pytest.raises(FormatError, match="TENSORSMITH_MAX_HEADER_BYTES"):
            ts.open(file(data))


def test_a_large_record_is_streamed(file, peak_mebibytes):
    path = file(packed_record({"w": new(np.zeros(40_000_000, "float32")), "after": new(A)}))
    assert peak_mebibytes("verify", path) < 150


def test_a_mutated_record_gives_values_or_our_error(file):
    whole, random = packed_record({"a": [param(new(A))], "b": old(B)}), np.random.default_rng(0)
    for _ in range(500):
        mutated = bytearray(whole)
        mutated[random.integers(len(whole))] = random.integers(256)
        try:
            with ts.open(file(mutated)) as checkpoint:
                for tensor in checkpoint.values():
                    tensor.tobytes()
        except ts.TensorsmithError:
            continue


@pytest.mark.parametrize(("module", "build", "form"), [("cbor2", burnpack, new), ("msgpack", packed_record, old)])
def test_a_missing_package_names_the_extra(file, monkeypatch, module, build, form):
    path = file(build({"w": form(A)}))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=r"\[burn\]"):
        ts.open(path)
