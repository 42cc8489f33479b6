import json
import subprocess
import sys
import tarfile
import time
import zipfile

import h5py
import ml_dtypes
import numpy as np
import pytest
from oracles import assert_holds, assert_same, random_array

import tensorsmith as ts
from tensorsmith.errors import ArgumentError, ClosedError, FormatError, StorageError
from tensorsmith.formats.hdf5 import datasets, tiles
from tensorsmith.storage import tile_cache

NUMBERS = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
ARRAY = random_array((13, 7, 5))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model" / "weights.h5"


def every_dtype(order):
    return {code: random_array((4, 3), np.dtype(code).newbyteorder(order)) for code in NUMBERS}


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("options", [{}, {"chunks": (3, 2), "compression": "gzip", "shuffle": True}])
@pytest.mark.parametrize("user_block", [0, 512, 4096])
def test_dtypes(path, order, options, user_block):
    with h5py.File(path, "w", userblock_size=user_block) as file:
        for name, array in every_dtype(order).items():
            file.create_dataset(name, data=array, **options)
        file["scalar"], file["empty"] = np.float32(2), ARRAY[:0]
        file.create_dataset("unwritten", (3,), "i2", fillvalue=7)
    others = {"scalar": np.array(2, "f4"), "empty": ARRAY[:0], "unwritten": np.full(3, 7, "i2")}
    assert_holds(path, every_dtype(order) | others)


def test_a_contiguous_dataset_is_a_range_of_the_file(path):
    with h5py.File(path, "w") as file:
        file["w"] = ARRAY
    path.write_bytes(bytes(1024) + path.read_bytes())
    with ts.open(path) as checkpoint:
        assert checkpoint.format == "hdf5"
        assert path.read_bytes()[checkpoint["w"].location.data_start :].startswith(ARRAY.tobytes())


@pytest.mark.usefixtures("tiny_chunks")
def test_regions(path):
    compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    compact.set_layout(h5py.h5d.COMPACT)
    with h5py.File(path, "w") as file:
        file.create_dataset("a/chunked", data=ARRAY, chunks=(4, 3, 2), compression="lzf", fletcher32=True)
        file.create_dataset("compact", data=ARRAY, dcpl=compact)
    with ts.open(path) as checkpoint:
        for tensor in checkpoint.values():
            for view in (lambda x: x, lambda x: x.T, lambda x: x[2:9, 1:, 3], lambda x: x[::-3, ::2]):
                assert_same(view(tensor), view(ARRAY))
    with pytest.raises(ClosedError):
        tensor.tobytes()


def test_unusual_bit_layouts(path):
    twelve, brain = h5py.h5t.STD_I16BE.copy(), h5py.h5t.IEEE_F32LE.copy()
    twelve.set_precision(12)
    brain.set_fields(15, 7, 8, 0, 7)
    brain.set_size(2)
    values = np.array([-5, 0, 256], "i2")
    with h5py.File(path, "w") as file:
        for name, kind in ((b"twelve", twelve), (b"brain", brain)):
            h5py.h5d.create(file.id, name, kind, h5py.h5s.create_simple((3,))).write(h5py.h5s.ALL, h5py.h5s.ALL, values)
    assert_holds(path, {"twelve": values, "brain": values.astype(ml_dtypes.bfloat16)})


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_keras(path, compression):
    brain = ARRAY.astype(ml_dtypes.bfloat16)
    with h5py.File(path, "w") as file:
        file["vars/0"] = brain.view("V2")
        file.create_dataset("vars/1", data=brain.view("V2"), compression="gzip")
        file["vars/0"].attrs["dtype"] = file["vars/1"].attrs["dtype"] = "bfloat16"
    with zipfile.ZipFile(keras := path.with_suffix(".keras"), "w", compression) as archive:
        archive.writestr("config.json", "{}")
        archive.write(path, "model.weights.h5")
    assert_holds(keras, {"vars/0": brain, "vars/1": brain})
    assert "config.json" in ts.convert(keras, path.with_suffix(".safetensors"), verify=True).left_out[0]


def test_links_and_order(path):
    with h5py.File(path, "w", track_order=True) as file:
        file.create_group("z", track_order=False)["w"] = ARRAY
        file["z/up"], file["z/near"] = file["/"], h5py.SoftLink("./w")
        file["hard"], file["soft"] = file["z/w"], h5py.SoftLink("/z")
        file["dangling"], file["circle"] = h5py.SoftLink("/z/w/none"), h5py.SoftLink("circle")
    with ts.open(path) as checkpoint:
        tied = ["z/near", "z/w", "hard", "soft/near", "soft/w"]
        assert (list(checkpoint), checkpoint.ties) == ([*tied, "dangling", "circle"], [tied])
        assert "'z/up'" in checkpoint.origin.notes[0]


def test_attributes(path):
    with h5py.File(path, "w") as file:
        file["g/w"] = ARRAY
        file.attrs.update(note="café", epoch=41, names=np.array([b"a", b"b"]), pointer=file["g"].ref)
        file["g/w"].attrs["rate"] = 0.5
    with ts.open(path) as checkpoint:
        assert checkpoint.metadata == {"note": "café", "epoch": "41", "names": '["a", "b"]', "g/w/rate": "0.5"}
        assert "'pointer'" in checkpoint.origin.notes[0]


def test_what_cannot_be_read_is_listed(path, cli):
    with h5py.File(path, "w") as file:
        file["w"], file["string"], file["compound"] = ARRAY, ["a", "b"], np.zeros(3, "i4,f4")
        file["null"] = h5py.Empty("f4")
        file.create_dataset("external", (4,), "u1", external=[("../other.bin", 0, 4)])
        file.create_dataset("filter", (4,), "u1", compression=32123, allow_unknown_filter=True)
        layout = h5py.VirtualLayout((4,), "f4")
        layout[:] = h5py.VirtualSource("../other.h5", "w", (4,))
        file.create_virtual_dataset("virtual", layout)
    listed = {each["name"]: (each["dtype"], each["shape"]) for each in cli("inspect", path, "--json").json["tensors"]}
    assert (listed["string"], listed["compound"]) == (("string", [2]), ("compound", [3]))
    assert listed["virtual"] == ("float32", [4])
    for name in listed.keys() - {"w"}:
        with pytest.raises(FormatError, match=f"'{name}' can't be read: .*{name}"):
            ts.convert(path, path.with_suffix(".safetensors"), include=name)


def test_external_links_stay_in_the_folder(path, tmp_path):
    for other in (path.with_name("side.h5"), tmp_path / "outside.h5"):
        with h5py.File(other, "w") as file:
            file["g/w"], file["g/back"] = ARRAY, h5py.ExternalLink(path.name, "/")
    with h5py.File(path, "w") as file:
        file["side"], file["missing"] = h5py.ExternalLink("side.h5", "/g"), h5py.ExternalLink("none.h5", "/")
        file["up"] = h5py.ExternalLink("../outside.h5", "/g")
        file["absolute"] = h5py.ExternalLink(str(tmp_path / "outside.h5"), "/g")
        file["through"] = h5py.SoftLink("/up/w")
    assert_holds(path, {"side/w": ARRAY}, include="side*")
    for name in ("up", "absolute", "through"):
        with pytest.raises(FormatError, match="not a file inside the model's folder"):
            ts.open(path, include=name)
    with pytest.raises(FormatError, match=r"none\.h5"):
        ts.open(path, include="missing")


def test_damage(path, cli):
    with h5py.File(path, "w") as file:
        start = file.create_dataset("w", data=ARRAY, compression="gzip").id.get_chunk_info(0).byte_offset
    whole = path.read_bytes()
    path.write_bytes(whole[:start] + bytes(20) + whole[start + 20 :])
    assert cli("convert", path, "out.safetensors").is_error(path.name, "'w'", "damaged")
    path.write_bytes(whole[:-1])
    assert cli("inspect", path).is_error(path.name, "truncated")


def test_an_error_that_is_never_freed_does_not_crash_the_exit(path):
    """Python 3.12 leaves such a cycle by itself, and the command line collects none as it exits."""
    with h5py.File(path, "w") as file:
        file["w"] = ARRAY
    path.write_bytes(path.read_bytes()[:-1])
    code = """
import gc, sys, tensorsmith as ts
try:
    ts.open(sys.argv[1])
except ts.TensorsmithError as error:
    error.cycle = error
    gc.freeze()
    sys.exit(2)
"""
    assert subprocess.run([sys.executable, "-c", code, path], timeout=120).returncode == 2


def test_a_damaged_heap_of_strings_does_not_hang(path, cli):
    ts.save({"w": ARRAY}, path, metadata={"note": "x"})
    whole = bytearray(path.read_bytes())
    whole[whole.index(b"GCOL") + 24] = 0x7F
    path.write_bytes(whole)
    done = cli("convert", path, "out.safetensors")
    assert (done.status, "'note'" in done.out + done.err) == (0, True)


def test_a_tar_is_no_user_block(path):
    ts.save({"w": ARRAY}, path)
    with tarfile.open(path.with_suffix(".tar"), "w", format=tarfile.USTAR_FORMAT) as archive:
        archive.add(path, path.name)
    with ts.open(path.with_suffix(".tar")) as checkpoint:
        assert (checkpoint.origin.path.name, checkpoint["w"].tolist()) == (path.name, ARRAY.tolist())


def test_without_h5py_and_without_closing(path):
    def run(code):
        return subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)

    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=ARRAY, chunks=True)
    opening = "import tensorsmith as ts; kept = ts.open(sys.argv[1]); kept['w'].tobytes()"
    assert "[hdf5] extra" in run(f"import sys; sys.modules['h5py'] = None; {opening}").stderr
    assert ((done := run(f"import sys; {opening}")).returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(("byte_order", "order"), [("little", "<"), ("big", ">")])
def test_h5py_reads_what_we_write(path, byte_order, order):
    tensors = every_dtype("<") | {"g/z": ARRAY.T, "g/a": np.array(3, "f4"), "größe": ARRAY[:0]}
    metadata = {"z": "café", "long": json.dumps(list(range(30_000)))}
    result = ts.save(tensors, path, byte_order=byte_order, metadata=metadata | {"nul": "\0"}, verify=True)
    assert "'nul'" in result.left_out[0]
    with h5py.File(path) as file:
        assert (list(file), list(file["g"])) == ([*NUMBERS, "g", "größe"], ["z", "a"])
        assert dict(file.attrs) == metadata
        for name, array in tensors.items():
            assert (file[name].dtype, dict(file[name].attrs)) == (array.dtype.newbyteorder(order), {})
            np.testing.assert_array_equal(file[name][()].astype(array.dtype), array, strict=True)


def test_bfloat16_and_ties_are_written(path):
    tensor = ts.asarray(ARRAY).astype("bfloat16")
    ts.save({"a": tensor, "g/b": tensor}, path, verify=True)
    with h5py.File(path) as file:
        assert file["a"] == file["g/b"]
        assert (file["a"].dtype, dict(file["a"].attrs)) == ("V2", {"dtype": "bfloat16"})
        assert file["a"][()].tobytes() == tensor.tobytes()
    with pytest.raises(ArgumentError, match="big-endian hdf5 has no bfloat16"):
        ts.save({"a": tensor}, path, byte_order="big", force=True)


@pytest.mark.parametrize("names", [["/a"], ["a/"], ["a//b"], ["a/./b"], ["a/b/c", "a"], ["x" * 70_000]])
def test_names_that_are_no_paths_are_refused(path, names):
    with pytest.raises(ArgumentError, match="--rename"):
        ts.save(dict.fromkeys(names, ARRAY), path)


def test_many_tensors_and_no_timestamps(path):
    tensors = {f"g{n // 500}/w{n}": random_array(n % 40 * 50, seed=n) for n in range(1500)}
    ts.save(tensors, path)
    time.sleep(1.1)
    ts.save(tensors, again := path.with_name("again.h5"))
    assert path.read_bytes() == again.read_bytes()
    assert list(ts.open(path)) == list(tensors)
    with h5py.File(path) as file:
        assert all(np.array_equal(file[name], array) for name, array in tensors.items())


def test_memory_is_bounded_for_compressed_datasets(path, peak_mebibytes):
    with h5py.File(path, "w") as file:
        for number in range(6):
            file.create_dataset(str(number), data=np.ones((2048, 4096), "f4"), chunks=(256, 256), compression="lzf")
    assert peak_mebibytes("convert", path, "out.safetensors") < 150


@pytest.mark.parametrize("chunks", [(4096, 32), (4096, 10240)], ids=["columns", "one"])
def test_memory_is_bounded_for_any_chunk_shape(path, peak_mebibytes, chunks):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=np.ones((4096, 10240), "f4"), chunks=chunks, compression=1)
    assert peak_mebibytes("convert", path, "out.safetensors") < 150


@pytest.fixture
def tiny_tiles(monkeypatch, tiny_chunks):
    """Small datasets then have many tiles, overflow into the temporary file, and may have large chunks."""
    monkeypatch.setattr(tiles, "_TILE_BYTES", 128)
    monkeypatch.setattr(tiles, "_LARGEST_CHUNK", 256)
    monkeypatch.setattr(tile_cache, "MEMORY_BYTES", 512)
    monkeypatch.setattr(datasets, "CHUNK_BYTES", 48)
    monkeypatch.setattr(datasets, "WIDE_CHUNK_BYTES", 256)


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("chunks", [(13, 1, 1), (2, 3, 2), (1, 7, 5), (9, 4, 4), (13, 7, 5)], ids=str)
@pytest.mark.parametrize(
    "filters",
    [{}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True, "fletcher32": True}, {"compression": "lzf"}],
    ids=["none", "gzip", "shuffled", "lzf"],
)
def test_any_chunks_in_any_order(path, tmp_path, chunks, filters):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=ARRAY.astype(">f4"), chunks=chunks, **filters)
        file.create_dataset("part", ARRAY.shape, "f4", chunks=chunks, fillvalue=7, **filters)[:2] = ARRAY[:2]
        part = file["part"][()]
    ts.convert(path, tmp_path / "out.npz", threads=3)
    assert_holds(tmp_path / "out.npz", {"w": ARRAY, "part": part})
    with ts.open(path) as checkpoint:
        assert_same(checkpoint["w"].T, ARRAY.T)
        assert_same(checkpoint["w"][1::3, 2:, ::-2], ARRAY[1::3, 2:, ::-2])


@pytest.fixture
def columns(path, tiny_tiles):
    with h5py.File(path, "w") as file:
        file.create_dataset("w", data=ARRAY, chunks=(13, 1, 1), compression="gzip")
    return path


def test_each_chunk_is_decoded_once(columns, tmp_path, monkeypatch):
    decode, decoded = datasets._Regions._decode, []
    monkeypatch.setattr(datasets._Regions, "_decode", lambda *given: decoded.append(len(given[-1])) or decode(*given))
    ts.convert(columns, tmp_path / "out.npz", threads=3)
    assert sum(decoded) == ARRAY.nbytes


def test_a_temporary_folder_that_cant_be_used_is_named(columns, tmp_path, monkeypatch):
    monkeypatch.setattr(tile_cache, "_by_process", {})
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(StorageError, match=r"temporary file.*TMPDIR"):
        ts.convert(columns, tmp_path / "out.npz")


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("place", [40, -1], ids=["data", "checksum"])
def test_a_damaged_large_chunk(path, place):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("w", data=ARRAY, chunks=ARRAY.shape, compression="gzip")
        chunk = bytearray(dataset.id.read_direct_chunk((0, 0, 0))[1])
        chunk[place] ^= 1
        dataset.id.write_direct_chunk((0, 0, 0), bytes(chunk))
    with pytest.raises(FormatError, match="'w' is damaged"), ts.open(path) as checkpoint:
        checkpoint["w"].copy()
