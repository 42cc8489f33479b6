"""Orbax's folders, whose arrays tensorstore writes."""

import itertools
import json
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import tensorstore
from jax_files import flax_bytes, orbax_store, save_tree, write_orbax, write_zarr
from safetensors.numpy import load_file, save_file
from web_server import serving

import tensorsmith as ts
from tensorsmith.base.scope import Scope
from tensorsmith.errors import FormatError, UnknownFormatError
from tensorsmith.formats.base import Input
from tensorsmith.formats.orbax import compressed
from tensorsmith.formats.orbax.stores import open_store
from tensorsmith.storage import tile_cache
from tensorsmith.storage.compression import Cursor

A = np.random.default_rng(0).normal(size=(64, 48)).astype("float32")
layouts = pytest.mark.parametrize(("ocdbt", "zarr3", "compress"), list(itertools.product([False, True], repeat=3)))


def assert_holds(path, arrays):
    with ts.open(path) as model:
        assert model.format == "orbax"
        found = {name: (each.dtype.name, each.shape, each.tobytes()) for name, each in model.items()}
    assert found == {name: (each.dtype.name, each.shape, each.tobytes()) for name, each in arrays.items()}
    return model


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@layouts
def test_arrays_in_every_layout(tmp_path, ocdbt, zarr3, compress):
    arrays = {
        **dict.fromkeys(("whole", "rows", "columns", "overhanging"), A),
        "a/b": A.astype(ml_dtypes.bfloat16),
        "eighth": A.astype(ml_dtypes.float8_e5m2),
        "mask": A > 0,
        "complex": A.view("complex64"),
        "count": np.array(3, "int32"),
        "zeros": np.zeros((2, 2)),
        "empty": A[:0],
    }
    chunks = {"rows": (16, 48), "columns": (64, 12), "overhanging": (30, 20)}
    assert_holds(save_tree(tmp_path, arrays, ocdbt=ocdbt, zarr3=zarr3, compress=compress, chunks=chunks), arrays)


@pytest.mark.parametrize(
    "options",
    [
        {"zarr3": True, "inner": (10, 12)},
        {"compressor": {"id": "gzip", "level": 1}},
        {"dtype": ">f4"},
        {"dimension_separator": "/"},
        {"node_bytes": 300},  # a B+tree of several levels
    ],
)
def test_rarer_ways_of_storing(tmp_path, options):
    assert_holds(
        save_tree(tmp_path, {"v": A, "w": A}, chunks={"v": (30, 24), "w": (10, 12)}, **options), {"v": A, "w": A}
    )


@pytest.mark.parametrize(("options", "cause"), [({"compressor": {"id": "blosc"}}, "blosc"), ({"order": "F"}, "column")])
def test_an_unknown_way_of_storing_is_named(tmp_path, options, cause):
    with ts.open(save_tree(tmp_path, {"w": A}, **options)) as model, pytest.raises(FormatError, match=cause):
        model["w"].tobytes()


def test_the_tree_and_its_plain_values(tmp_path):
    plain = {"step": 7, "rate": 0.5, "done": True, "name": "run", "none": None, "dict": {}, "list": []}
    save_tree(tmp_path, {"layers": [{"w": A}, [A]], **plain})
    model = assert_holds(tmp_path, {"layers.0.w": A, "layers.1.0": A})
    assert model.metadata == {"step": "7", "rate": "0.5", "done": "True", "name": "run", "none": "None"}
    assert repr(model.origin.nested()) == repr({"layers": [{"w": "layers.0.w"}, ["layers.1.0"]], **plain})


@pytest.mark.parametrize("name", ["_METADATA", "manifest.ocdbt"])
def test_a_file_stands_for_its_tree_on_a_server_too(tmp_path, name):
    assert_holds(save_tree(tmp_path, {"w": A}) / name, {"w": A})
    with serving(tmp_path) as server:
        assert_holds(f"{server.url}/{name}", {"w": A})


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("placeholder", ["PLACEHOLDER://big", {"driver": "zarr", "kvstore": {"path": "big"}}])
def test_an_aggregate_file(tmp_path, ocdbt, placeholder):
    write_zarr(orbax_store(tmp_path, ocdbt=ocdbt), "big", A)
    (tmp_path / "checkpoint").write_bytes(flax_bytes({"big": placeholder, "pair": (A[0], 3)}))
    for path in (tmp_path, tmp_path / "checkpoint"):
        model = assert_holds(path, {"big": A, "pair.0": A[0]})
        assert model.origin.nested() == {"big": "big", "pair": ("pair.0", 3)}


def test_arrays_that_no_tree_lists_are_not_lost_silently(tmp_path):
    save_tree(tmp_path, {"v": A, "w": A})
    edit_json(tmp_path / "_METADATA", lambda record: record["tree_metadata"].pop("('v',)"))
    assert "'v'" in assert_holds(tmp_path, {"w": A}).origin.notes[0]
    (tmp_path / "_METADATA").unlink()
    assert "no _METADATA" in assert_holds(tmp_path, {"v": A, "w": A}).origin.notes[0]


def test_a_step_names_its_items(tmp_path):
    step = tmp_path / "ckpt_5"
    save_tree(step / "params", {"w": A})
    save_tree(step / "state", {"m": -A})
    for path, content in {"config/metadata": {"rate": 2}, "metrics/metrics": {"loss": 1}, "loader/0.json": {}}.items():
        (step / path).parent.mkdir()
        (step / path).write_text(json.dumps(content))
    record = {"custom_metadata": {"by": "me"}, "item_handlers": {"params": "", "ema": ""}}
    (step / "_CHECKPOINT_METADATA").write_text(json.dumps(record))
    model = assert_holds(step, {"params.w": A, "state.m": -A})
    assert model.metadata == {"config.rate": "2", "metrics.loss": "1", "custom_metadata.by": "me"}
    assert model.origin.nested() == {"config": {"rate": 2}, "params": {"w": "params.w"}, "state": {"m": "state.m"}}
    assert "'ema'" in model.origin.notes[0]
    assert "'loader'" in model.origin.notes[1]
    assert_holds(step / "params", {"w": A})


def test_the_item_that_the_newer_interface_names_itself_adds_no_prefix(tmp_path):
    save_tree(tmp_path / "state", {"w": A})
    (tmp_path / "_CHECKPOINT_METADATA").write_text("{}")
    assert_holds(tmp_path, {"state.w": A})
    (tmp_path / "orbax.checkpoint").touch()
    assert_holds(tmp_path, {"w": A})


def test_a_root_stands_for_its_only_finished_step(tmp_path):
    save_tree(tmp_path / "9" / "default", {"w": A})
    unfinished = save_tree(tmp_path / "10.orbax-checkpoint-tmp-17" / "default", {"w": -A}).parent
    assert "unfinished" in assert_holds(tmp_path, {"w": A}).origin.notes[0]
    with pytest.raises(FormatError, match="unfinished"):
        ts.open(unfinished)
    unfinished.rename(tmp_path / "10")
    with pytest.raises(UnknownFormatError, match="'10', '9'") as refusal:
        ts.open(tmp_path)
    assert_holds(str(refusal.value).rpartition(" ")[2], {"w": -A})


def test_a_folder_with_other_weights_is_not_taken_for_a_root(tmp_path):
    save_tree(tmp_path / "9" / "default", {"w": A})
    save_file({"other": A}, tmp_path / "model.safetensors")
    with ts.open(tmp_path) as model:
        assert list(model) == ["other"]


@pytest.mark.parametrize("zarr3", [False, True])
def test_a_missing_chunk_is_an_error(tmp_path, zarr3):
    save_tree(tmp_path, {"w": A}, ocdbt=False, zarr3=zarr3, chunks={"w": (32, 48)})
    (tmp_path / "w" / ("c/1/0" if zarr3 else "1.0")).unlink()
    with pytest.raises(FormatError, match=r"chunk 'w/.*0' is missing"):
        ts.open(tmp_path)


def test_older_releases_omit_chunks_of_zeros_in_zarr_3_only(tmp_path):
    arrays = {"w": np.concatenate([A, np.zeros_like(A)])}
    for zarr3 in (False, True):
        folder = save_tree(tmp_path / str(zarr3), arrays, zarr3=zarr3, chunks={"w": (32, 24)}, keeps_zeros=False)
        assert bool(assert_holds(folder, arrays).origin.notes) == zarr3


def largest_data_file(folder):
    return max((folder / "ocdbt.process_0" / "d").iterdir(), key=lambda path: path.stat().st_size)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: shutil.rmtree(folder / "ocdbt.process_0"), "is missing"),
        (lambda folder: shutil.rmtree(folder / "d"), "is missing"),
        (lambda folder: largest_data_file(folder).write_bytes(b"short"), "truncated"),
        (lambda folder: (folder / "manifest.ocdbt").unlink(), "unfinished"),
        (lambda folder: flip(folder / "manifest.ocdbt", -1), "checksum"),
        (lambda folder: flip(largest_data_file(folder), 0), "damaged"),
        (lambda folder: (folder / "_strings.json").unlink(), "_strings.json lacks"),
    ],
)
def test_a_damaged_database_is_refused(tmp_path, damage, cause):
    damage(save_tree(tmp_path / "tree", {"w": A, "name": "run"}))
    with pytest.raises(FormatError, match=cause):
        ts.convert(tmp_path / "tree", tmp_path / "out.safetensors")


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("rows", [63, 65])
def test_a_chunk_of_another_size_is_refused(tmp_path, rows, compress):
    folder = save_tree(tmp_path / "tree", {"w": A}, ocdbt=False, compress=compress)
    edit_json(folder / "w" / ".zarray", lambda record: record.update(shape=[rows, 48], chunks=[rows, 48]))
    with pytest.raises(FormatError, match=f"{rows * 48 * 4:,} bytes"):
        ts.convert(folder, tmp_path / "out.safetensors")


def test_a_name_cannot_lead_out_of_the_folder(tmp_path):
    save_tree(tmp_path / "other", {"w": A}, ocdbt=False)
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree" / "checkpoint").write_bytes(flax_bytes({"w": "PLACEHOLDER://../other/w"}))
    with pytest.raises(FormatError, match="not a file inside"):
        ts.open(tmp_path / "tree")


@pytest.mark.parametrize(("field", "limit"), [("shape", "MAX_ENTRIES"), ("chunks", "MAX_EXPANSION")])
def test_a_shape_cannot_ask_for_endless_work(tmp_path, field, limit):
    save_tree(tmp_path, {"w": A}, ocdbt=False)
    edit_json(tmp_path / "w" / ".zarray", lambda record: record.update({field: [2**30, 2**30]}))
    with pytest.raises(FormatError, match=limit):
        ts.open(tmp_path)


def test_listing_needs_neither_tensorstore_nor_numpy(tmp_path):
    folder = write_orbax(tmp_path, {"w": A})
    code = "import sys, tensorsmith as ts; print(*ts.open(sys.argv[1]), *{'tensorstore', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, folder], text=True) == "w\n"


@pytest.mark.parametrize("compression", [None, {"id": "zstd", "level": 3}])
@pytest.mark.parametrize("node_bytes", [200, 10**6])
def test_a_database_has_what_tensorstore_last_wrote(tmp_path, compression, node_bytes):
    config = {"compression": compression, "max_decoded_node_bytes": node_bytes, "max_inline_value_bytes": 20}
    store, random = orbax_store(tmp_path, ocdbt=True, **config), np.random.default_rng(0)

    def assert_agrees():
        with Scope() as scope:
            ours = open_store(Input(tmp_path, scope))
            found = {key: ours.get(key).read(0, ours.get(key).size) for key in ours.listing()}
        assert found == {key.decode(): store[key] for key in store.list().result()}

    for _ in range(150):  # versions, which overwrite some keys
        store["é/" + "".join(random.choice(list("ab/"), random.integers(7)))] = random.bytes(random.integers(40))
    assert_agrees()
    store.delete_range(tensorstore.KvStore.KeyRange()).result()
    assert_agrees()


def test_a_damaged_index_of_a_shard_is_refused(tmp_path):
    save_tree(tmp_path, {"w": A}, ocdbt=False, zarr3=True, compress=False, inner=(32, 24))
    flip(tmp_path / "w" / "c" / "0" / "0", -20)
    with pytest.raises(FormatError, match="shard 'w/c/0/0'"):
        ts.open(tmp_path)


def test_the_database_of_one_process_is_no_checkpoint(tmp_path):
    with pytest.raises(UnknownFormatError):
        ts.open(write_orbax(tmp_path, {"w": A}) / "ocdbt.process_0")


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize(
    ("chunk", "is_transposed", "has_room", "passes"),
    [((64, 48), False, True, 1), ((64, 6), False, True, 1), ((64, 6), False, False, 1.1), ((64, 48), True, True, 2)],
)
def test_a_chunk_is_not_decoded_for_each_read(tmp_path, monkeypatch, chunk, is_transposed, has_room, passes):
    sizes, read = [], Cursor.read
    with ts.open(save_tree(tmp_path / "tree", {"w": A}, chunks={"w": chunk})) as model:
        monkeypatch.setattr(Cursor, "read", lambda *given: sizes.append(len(piece := read(*given))) or piece)
        if not has_room:
            monkeypatch.setattr(compressed, "_PARKED_BYTES", 0)
        ts.save({"w": model["w"].T if is_transposed else model["w"]}, tmp_path / "out.safetensors")
        assert not tile_cache.shared()._tiles
    np.testing.assert_array_equal(load_file(tmp_path / "out.safetensors")["w"], A.T if is_transposed else A)
    assert A.nbytes <= sum(sizes) <= passes * A.nbytes


def test_a_large_chunk_is_never_in_memory(tmp_path, peak_mebibytes):
    folder = write_orbax(tmp_path, {"w": np.tile(A, (2**14, 1))})
    assert peak_mebibytes("convert", folder, "out.safetensors") < 150


@pytest.mark.parametrize("zarr3", [False, True])
def test_the_share_of_one_process_is_no_checkpoint(tmp_path, zarr3):
    save_tree(tmp_path, {"w": A}, chunks={"w": (32, 48)}, zarr3=zarr3)
    # The merged database keeps the chunk, as if another host had written it.
    del orbax_store(tmp_path / "ocdbt.process_0", ocdbt=True)["w/c/1/0" if zarr3 else "w/1.0"]
    assert_holds(tmp_path, {"w": A})
    with pytest.raises(UnknownFormatError):
        ts.open(tmp_path / "ocdbt.process_0" / "manifest.ocdbt")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64", "float16", "complex64"])
def test_a_scalar_of_any_type_is_a_python_number(tmp_path, dtype):
    number = np.array(2.5 - 3j if "complex" in dtype else -3).astype(dtype)[()]
    save_tree(tmp_path, {"w": A, "n": number})
    assert_holds(tmp_path, {"w": A})
    assert repr(ts.load(tmp_path)["n"]) == repr(number.item())


def test_a_step_may_be_a_fraction_as_in_flax(tmp_path):
    save_tree(tmp_path / "checkpoint_1.5", {"w": A})
    assert_holds(tmp_path, {"w": A})
    save_tree(tmp_path / "checkpoint_1", {"w": -A})
    with pytest.raises(UnknownFormatError, match=r"The latest is .*checkpoint_1\.5$"):
        ts.open(tmp_path)


def test_what_is_only_numbered_as_a_step_is_not_one(tmp_path):
    save_tree(tmp_path / "9" / "default", {"w": A})
    (tmp_path / "slurm_4711").write_text("a log")
    (tmp_path / "plots_10").mkdir()
    assert assert_holds(tmp_path, {"w": A}).origin.notes == ()
