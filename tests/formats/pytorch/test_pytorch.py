"""Reading what torch.save writes."""

import argparse
import collections
import io
import os
import pickle
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_holds, assert_same, random_array, torch_bytes

import tensorsmith as ts

DTYPES = (  # noqa: SIM905
    "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 uint16 uint32 uint64 bool complex64 complex128 "
    "complex32 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
).split()
Pair = collections.namedtuple("Pair", "first second")


class Tagged(torch.Tensor):
    pass


class Slotted:
    __slots__ = ("weight",)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.fixture(params=["zip", "legacy"])
def save(request, path):
    def save(content, **options):
        torch.save(content, path, _use_new_zipfile_serialization=request.param == "zip", **options)
        return path

    return save


def rezip(path, change=lambda name, data: data, **options):
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, data in members.items():
            if data is not None:
                with archive.open(name, "w", force_zip64=True) as member:
                    member.write(data)
    return path


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype(save):
    state = {name: torch.arange(1, 13).reshape(3, 4).to(getattr(torch, name))[1:, ::2] for name in DTYPES}
    assert_holds(save(state), state)


def test_packed_float4_counts_both_halves_of_a_byte(path):
    packed = torch.arange(24, dtype=torch.uint8).reshape(4, 6)
    torch.save({"plain": packed.view(torch.float4_e2m1fn_x2), "turned": packed.view(torch.float4_e2m1fn_x2).T}, path)
    with ts.open(path) as checkpoint:
        assert (checkpoint["plain"].shape, checkpoint["plain"].tobytes()) == ((4, 12), torch_bytes(packed))
        assert (checkpoint["turned"].shape, checkpoint["turned"].tobytes()) == ((6, 8), torch_bytes(packed.T))


@pytest.mark.usefixtures("tiny_chunks")
@given(axes=st.lists(st.tuples(st.integers(0, 7), st.integers(0, 40)), max_size=4), offset=st.integers(0, 50))
def test_any_offset_and_strides(path, axes, offset):
    view = torch.arange(1100.0).as_strided([n for n, _ in axes], [stride for _, stride in axes], offset)
    torch.save(view, path)
    assert_holds(path, {"tensor": view})
    assert_holds(rezip(path, compression=zipfile.ZIP_DEFLATED), {"tensor": view})


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_arrays_and_tensors_in_every_protocol(save, protocol):
    state = {
        "tensor": torch.ones(2),
        "large": random_array((300, 400)),
        "fortran": np.asfortranarray(random_array((30, 40), "float64")),
        "permuted": random_array((3, 4, 5)).transpose(1, 0, 2),
        "big_endian": random_array(5, ">i4"),
        "bfloat16": random_array(4).astype(ml_dtypes.bfloat16),
        "empty": np.zeros((0, 3)),
    }
    path = save({**state, "best": np.float32(0.5), "words": {"a"}, "text": "é" * 2000}, pickle_protocol=protocol)
    assert_holds(path, state)
    assert ts.open(path).metadata == {"best": "0.5", "words.0": "a", "text": "é" * 2000}


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_plain_pickle(path, protocol):
    state = {"array": random_array((2, 3)), "tensor": torch.arange(600.0)[5:]}
    path.write_bytes(pickle.dumps(state, protocol))
    assert_holds(path, state)


def test_sign_flags(save):
    values = torch.randn(3, 4, dtype=torch.complex64)
    state = {"plain": values, "conj": values.conj().T, "neg": torch.arange(5)._neg_view()}
    assert_holds(save(state), state)
    assert ts.open(save(state)).ties == []


def test_ties_and_locations(save):
    buffer = torch.arange(100.0)
    with ts.open(path := save({"a": buffer[10:16].view(2, 3), "b": buffer[10:16].view(2, 3), "c": buffer})) as opened:
        tensor, location = opened["a"], opened["a"].location
        assert opened.ties == [["a", "b"]]
    assert (tensor.name, tensor.strides, tensor.size, tensor.nbytes, tensor.is_floating_point) == (
        "a",
        (3, 1),
        6,
        24,
        True,
    )
    assert (location.file, location.storage_elements, location.storage_offset) == (str(path), 100, 10)
    assert location.data_start == location.storage_data_start + 40
    assert path.read_bytes()[location.data_start :][:24] == torch_bytes(buffer[10:16])


def test_names_in_an_object_graph(save):
    a, b, c, d, e = (torch.full((2,), float(n)) for n in range(5))
    slotted, noted, wrapped = Slotted(), torch.ones(1), torch.ones(1).as_subclass(Tagged)
    slotted.weight, noted.scale = d, e
    graph = {
        0: [a, (Pair(b, 7),)],
        "args": argparse.Namespace(w=c, lr=0.1),
        "s": slotted,
        "noted": noted,
        "sub": wrapped,
    }
    graph["itself"] = graph
    expected = {
        "0.0": a,
        "0.1.0.0": b,
        "args.w": c,
        "s.weight": d,
        "noted": noted,
        "noted.scale": e,
        "sub": torch.ones(1),
    }
    assert_holds(path := save(graph), expected)
    assert ts.open(path).metadata == {"0.1.0.1": "7", "args.lr": "0.1"}
    assert "argparse.Namespace" in ts.inspect(path)["foreign_classes"]


def test_a_module_gives_its_state_dict_despite_sharing_and_cycles(save):
    shared = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.BatchNorm1d(2))
    model = torch.nn.Sequential(shared, torch.nn.Sequential(torch.nn.Sequential(shared)))
    model.trainer = shared.trainer = argparse.Namespace(model=model)
    with ts.open(save({"trainer": model.trainer, "model": model}), root="model") as checkpoint:
        for name, tensor in model.state_dict().items():
            assert_same(checkpoint[name], tensor)


def test_objects_that_all_refer_to_each_other_dont_explode(save):
    peers = [argparse.Namespace(weight=torch.ones(1)) for _ in range(25)]
    for peer in peers:
        vars(peer).update({f"peer{n}": other for n, other in enumerate(peers)})
    assert {f"{n}.weight" for n in range(25)} <= set(ts.open(save(peers)))


def test_nothing_that_a_file_names_is_called(save, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    description = ts.inspect(save({"w": torch.ones(1), "trap": Trap()}))
    assert description["foreign_classes"] == ["posix.mkdir"]
    assert not (tmp_path / "sprung").exists()


def test_a_file_from_a_gpu(path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save({"w": torch.ones(3)}, path)
    assert b"cuda:3" in path.read_bytes()
    assert_holds(path, {"w": torch.ones(3)})


def test_big_endian(path):
    state = {"w": torch.randn(3, 5).T}
    torch.save(state, path)

    def swap(name, data):
        return (
            b"big"
            if "byteorder" in name
            else np.frombuffer(data, "f4").byteswap().tobytes()
            if "/data/" in name
            else data
        )

    assert_holds(rezip(path, swap), state)
    assert torch.equal(torch.load(path)["w"], state["w"])


def test_a_large_deflated_member_on_many_threads(path, tmp_path):
    state = {"w": torch.arange(6_000_000, dtype=torch.int32)}
    torch.save(state, path)
    ts.convert(rezip(path, compression=zipfile.ZIP_DEFLATED, compresslevel=1), tmp_path / "out.safetensors", threads=4)
    assert_holds(tmp_path / "out.safetensors", state)


def test_a_storage_view_and_a_tensor_of_2017(path):
    class Old(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "7", "cuda:0", 10, ("8", 4, 6)) if value == "storage!" else None

    class OldTensor:
        def __reduce__(self):
            return torch.FloatTensor, (), ("storage!", 1, (2, 2), (1, 2))

    stream = io.BytesIO()
    for part in (0x1950A86A20F9469CFC6C, 1001, {"little_endian": True}, {"w": OldTensor()}, ["7"]):
        Old(stream, 2).dump(part)
    path.write_bytes(stream.getvalue() + (10).to_bytes(8, "little") + torch_bytes(torch.arange(10.0)))
    assert_holds(path, {"w": torch.tensor([[5.0, 7], [6, 8]])})


def test_python_2_strings_are_text_or_data_as_their_use_shows(path):
    data = np.float32([-1.5, 3e30])
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        b"(K\1K\2\x85cnumpy\ndtype\nU\2f4K\0K\1\x87R(K\3U\1<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
        b"\x89U\x08" + data.tobytes() + b"tb"
    )
    path.write_bytes(b"\x80\2}U\2\xc3\xa9" + array + b"s.")
    assert_holds(path, {"é": data})


def test_entries_without_numbers_are_listed_and_refused_only_if_selected(save, tmp_path):
    path = save({"w": torch.ones(1), "meta": torch.empty(2, 3, device="meta"), "words": np.array(["a"])})
    assert ts.open(path)["meta"].shape == (2, 3)
    with pytest.raises(ts.TensorsmithError, match=r"'meta'.*meta tensor.*'words'"):
        ts.convert(path, tmp_path / "out.safetensors")
    assert ts.convert(path, tmp_path / "out.safetensors", include="w").tensors == ("w",)


def test_a_name_clash_is_an_error_unless_filtered_out(save):
    path = save({"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}, "c": torch.ones(1)})
    with pytest.raises(ts.TensorsmithError, match=r"'a\.b'.*same name"):
        ts.open(path)
    assert list(ts.open(path, exclude="a.*")) == ["c"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda name, data: None if "/data/" in name else data, "missing"),
        (lambda name, data: data[:8] if "/data/" in name else data, "truncated"),
        (
            lambda name, data: data.replace(b"K\x07\x85", b"K\x09\x85") if ".pkl" in name else data,
            "outside its storage",
        ),
    ],
)
def test_extents_are_checked_at_open(path, change, cause):
    torch.save({"w": torch.ones(7)}, path)
    with pytest.raises(ts.TensorsmithError, match=f"'w'.*{cause}"):
        ts.open(rezip(path, change))


def test_every_truncation_is_refused(save):
    path = save({"w": torch.ones(70), "epoch": 3})
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ts.TensorsmithError, match=r"truncated|incomplete"):
            ts.open(path)


def test_shared_references_and_nesting_are_bounded(save, monkeypatch):
    monkeypatch.setenv("TENSORSMITH_MAX_ENTRIES", "10000")
    doubling = nested = [torch.ones(1)]
    for _ in range(40):
        doubling = [doubling, doubling]
    for _ in range(210):
        nested = [nested]
    for content, variable in ((doubling, "MAX_ENTRIES"), (nested, "MAX_NESTING")):
        with pytest.raises(ts.TensorsmithError, match=variable):
            ts.open(save(content))


class TwoStates:
    def __getstate__(self):
        return {"w": torch.zeros(1)}, {"w": torch.ones(1)}


@pytest.mark.parametrize("protocol", [2, 4])
def test_less_common_containers(save, protocol):
    one, traced = torch.ones(1), torch.fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)))
    content = {
        "queue": collections.deque([one], 20),
        "two": TwoStates(),
        "masked": np.ma.array([1.0, 2.0], mask=[False, True]),
        "counter": collections.Counter(a=one),
        "keys": {Pair(np.int64(5), "a"): one, (frozenset("a"), 1): one},
        "traced": traced,
        "huge": 2**10000,
    }
    expected = {"queue.0": one, "two.0.w": torch.zeros(1), "two.1.w": one, "counter.a": one}
    expected |= {"masked": np.float64([1, 2]), "masked.mask": np.array([False, True])}
    expected |= {"keys.(5, 'a')": one, "keys.1": one, "traced.0.weight": traced.state_dict()["0.weight"]}
    assert_holds(save(content, pickle_protocol=protocol), expected)


def test_what_gets_no_name_is_reported(save):
    path = save({"w": torch.ones(1), "keyed": {torch.ones(5): "x"}, "bytes": bytes(2 << 20), "same": [{"a": 1}] * 20})
    metadata, binary, keys = ts.inspect(path)["left_out"]
    assert "'bytes', 'same.16', 'same.17' and 2 more" in metadata
    assert "'bytes' (2.1 MB)" in binary
    assert keys.startswith("1 tensor with no name")
    path.write_bytes(path.read_bytes() + b"more")
    assert "not part of the saved object" in ts.inspect(path)["left_out"][-1]


def test_a_storage_that_no_named_tensor_views_is_reported(save):
    class OldParameter:
        def __reduce__(self):
            return torch.nn.Parameter, (), (torch.ones(1), torch.ones(5))  # the data, then the gradient

    assert ts.inspect(save({"w": OldParameter()}))["left_out"] == ["1 storage (20 B) of tensors that have no name"]


def test_a_lazy_parameter_is_listed_without_data(save):
    listing = ts.inspect(save(torch.nn.LazyLinear(3, bias=False).state_dict()))
    assert [(entry["name"], "lazy" in entry["unreadable"]) for entry in listing["tensors"]] == [("weight", True)]
