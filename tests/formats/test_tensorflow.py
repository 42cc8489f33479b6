import struct

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
import tensorflow_files as tf
from safetensors.numpy import load_file

import tensorsmith as ts
from tensorsmith.errors import FormatError, TensorsmithError, UnknownFormatError
from tensorsmith.formats.tensorflow import file_for_prefix


def random_array(dtype, shape=(3, 5), seed=0):
    bits = np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else 256, (*shape, np.dtype(dtype).itemsize))
    return bits.astype("u1").view(dtype)[..., 0]


EVERY_DTYPE = {name: random_array(name) for name in tf.CODES}
EVERY_DTYPE |= {"scalar": np.array(7, "i8"), "empty": np.zeros((0, 3), "f4")}
WEIGHTS = {"dense/kernel": np.arange(12, dtype="f4").reshape(3, 4), "dense/bias": np.ones(4, "f4")}
OTHER = {"dense/kernel": np.zeros((3, 4), "f4")}
PARTITIONED = {"rows": random_array("float32", (9000, 2)), "columns": random_array("int16", (3, 70, 2))}
CUTS = {"rows": (0, [63, 127, 8192]), "columns": (1, [1, 64])}


def assert_holds(path, arrays, **options):
    """Gives the notes as one text."""
    with ts.open(path, **options) as opened:
        assert opened.format == "tensorflow"
        found = {name: (each.dtype.name, each.shape, each.numpy().tobytes()) for name, each in opened.items()}
        assert found == {name: (each.dtype.name, each.shape, each.tobytes()) for name, each in arrays.items()}
        return "\n".join(opened.origin.notes)


def test_the_writer_has_the_published_checksum():
    crc = 0xE3069283
    assert tf.masked_crc(b"123456789") == struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


@pytest.mark.parametrize(
    "write", [tf.write_tensorflow_checkpoint, tf.write_saved_model, tf.write_tensorflow_v1, tf.write_frozen_graph]
)
def test_every_dtype_in_each_kind_of_file(tmp_path, write):
    assert_holds(write(tmp_path, EVERY_DTYPE), EVERY_DTYPE)


@pytest.mark.parametrize("options", [{"compress": True}, {"in_a_block": 3}, {"shards": 3}])
def test_blocks_and_shards(tmp_path, options):
    arrays = EVERY_DTYPE | {f"{'a' * 200}/layer_{n}/w": np.array([n], "i4") for n in range(40)}
    assert_holds(tf.write_bundle(tmp_path / "m", arrays, **options), arrays)


def test_big_endian(tmp_path):
    arrays = {name: array for name, array in EVERY_DTYPE.items() if name != "bfloat16"}
    assert_holds(tf.write_bundle(tmp_path / "m", arrays, big_endian=True), arrays)


def test_partitioned_variables_are_joined(tmp_path, tiny_chunks):
    assert not assert_holds(tf.write_bundle(tmp_path / "m", PARTITIONED, cuts=CUTS, shards=2), PARTITIONED)
    assert_holds(tf.write_old_checkpoint(tmp_path / "old", PARTITIONED, cuts=CUTS), PARTITIONED)


def test_an_old_checkpoint_may_be_compressed(tmp_path):
    assert_holds(tf.write_old_checkpoint(tmp_path / "old", WEIGHTS, compress=True, in_a_block=9), WEIGHTS)


def test_an_old_checkpoint_in_shards(tmp_path):
    first = tf.write_old_checkpoint(tmp_path / "m-00000-of-00002", WEIGHTS)
    second = tf.write_old_checkpoint(tmp_path / "m-00001-of-00002", PARTITIONED)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/tmp/m-?????-of-00002"\n')
    for path in (tmp_path, second, file_for_prefix(tmp_path / "m")):
        assert not assert_holds(path, WEIGHTS | PARTITIONED)
    first.unlink()
    with pytest.raises(FormatError, match="'m-00000-of-00002' is missing"):
        ts.open(second)


@pytest.fixture
def run(tmp_path):
    """Three steps, of which the latest has neither the highest number nor the last name."""
    folder = tmp_path / "run"
    for step, arrays in ((100, OTHER), (20, WEIGHTS), (300, OTHER)):
        tf.write_bundle(folder / f"model.ckpt-{step}", arrays, shards=2)
        (folder / f"model.ckpt-{step}.meta").write_bytes(tf.field(2, tf.node("w" * 200, "VariableV2")))
    (folder / "checkpoint").write_text('model_checkpoint_path: "/home/someone/run/model.ckpt-20"\n')
    return folder


@pytest.mark.parametrize("ending", [".index", ".meta", ".data-00000-of-00002", ".data-00001-of-00002"])
def test_each_file_stands_for_its_checkpoint(run, ending):
    assert not assert_holds(run / f"model.ckpt-20{ending}", WEIGHTS)


def test_a_folder_stands_for_the_step_that_it_names(run):
    for path in (run, run / "checkpoint"):
        assert "'model.ckpt-100.index', 'model.ckpt-300.index'" in assert_holds(path, WEIGHTS)


def test_the_named_path_may_be_escaped_and_from_windows(run):
    tf.write_bundle(run / "modèle's", PARTITIONED)
    (run / "checkpoint").write_text(r'model_checkpoint_path: "C:\\new\\mod\303\250le\'s"' + "\r\n")
    assert_holds(run, PARTITIONED)


def test_a_step_is_never_guessed(run):
    (run / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-5"')
    with pytest.raises(UnknownFormatError, match=r"names 'model.ckpt-5', which the folder lacks.*Name the one"):
        ts.open(run)
    (run / "checkpoint").unlink()
    with pytest.raises(UnknownFormatError, match=r"several checkpoints: 'model.ckpt-100.index'.*Name the one"):
        ts.open(run)


def test_a_lone_checkpoint_needs_no_state_file(tmp_path):
    tf.write_bundle(tmp_path / "bert_model.ckpt", WEIGHTS)
    assert not assert_holds(tmp_path, WEIGHTS)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "before_renaming"')
    assert "'before_renaming'" in assert_holds(tmp_path, WEIGHTS)


def test_a_prefix_leads_to_a_file(run, tmp_path):
    assert_holds(file_for_prefix(run / "model.ckpt-20"), WEIGHTS)
    assert file_for_prefix(run / "model.ckpt-2") is None
    assert file_for_prefix(run / "model.ckpt-[2]0") is None
    assert file_for_prefix(tmp_path / "no" / "folder") is None


def test_other_weights_in_the_folder_are_preferred(run):
    ts.save({"w": np.ones(2)}, run / "model.safetensors")
    with ts.open(run) as opened:
        assert list(opened) == ["w"]


def test_another_programs_index_is_no_checkpoint(tmp_path):
    (tmp_path / "search.index").write_bytes(b"IxF2" + bytes(100))
    np.save(tmp_path / "a.npy", np.ones(2))
    with ts.open(tmp_path) as opened:
        assert opened.format == "npy"


def test_missing_files_are_named(run):
    (run / "model.ckpt-20.data-00001-of-00002").unlink()
    with pytest.raises(FormatError, match=r"'dense/bias'.*'model.ckpt-20.data-00001-of-00002' is missing"):
        ts.open(run)
    assert_holds(run, {"dense/kernel": WEIGHTS["dense/kernel"]}, exclude="dense/bias")
    (run / "model.ckpt-20.index").unlink()
    for path in (run, run / "model.ckpt-20.data-00000-of-00002", run / "model.ckpt-20.meta"):
        with pytest.raises(FormatError, match=r"'model\.ckpt-20\.index'"):
            ts.open(path)


@pytest.mark.parametrize(
    ("ending", "change", "cause"),
    [
        (".data-00000-of-00002", lambda data: data[:-1], "00000-of-00002' is truncated"),
        (".data-00000-of-00002", lambda data: b"version https://git-lfs.github.com", "git lfs pull"),
        (".index", lambda data: b"version https://git-lfs.github.com", "git lfs pull"),
        (".index", lambda data: data[:-9], "truncated"),
        (".index", lambda data: data.replace(b"bias", b"bIas"), "CRC"),
    ],
)
def test_damage_is_explained(run, ending, change, cause):
    file = run / f"model.ckpt-20{ending}"
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(FormatError, match=cause):
        ts.open(run)


def test_entries_that_dont_fit_are_refused(tmp_path):
    with pytest.raises(FormatError, match="need 12 bytes, but the file gives it 8"):
        ts.open(tf.write_bundle(tmp_path / "m", {"w": (1, (3,), bytes(8))}))
    with pytest.raises(UnknownFormatError, match="of version 2"):
        ts.open(tf.write_table(tmp_path / "m.index", {b"": tf.field(1, 1) + tf.field(3, tf.field(2, 2))}))


def test_what_is_not_numbers_doesnt_stop_a_conversion(cli, tmp_path):
    values = {name + tf.SUFFIX: array for name, array in WEIGHTS.items()}
    values |= {"_CHECKPOINTABLE_OBJECT_GRAPH": b"\n\0", f"note{tf.SUFFIX}": "héllo".encode(), "blob": b"\xff"}
    tf.write_bundle(tmp_path / "m", values | {"iterator": (tf.VARIANT, (2,), b"state")})
    done = cli("convert", "m.index", "out.safetensors")
    assert done.status == 0, done
    assert "'blob', 'iterator'" in done.out + done.err
    np.testing.assert_equal(load_file(tmp_path / "out.safetensors"), WEIGHTS)
    with ts.open(tmp_path / "out.safetensors") as written:
        assert written.metadata["note"] == "héllo"


def test_numbers_of_a_type_that_we_lack_are_not_dropped(tmp_path):
    index = tf.write_bundle(tmp_path / "m", {"w": (29, (2,), b"\1\2")})
    with pytest.raises(FormatError, match=r"its type is int4.*--exclude"):
        ts.convert(index, tmp_path / "out.safetensors")


def test_names_keep_their_ending_if_two_would_be_one(tmp_path):
    arrays = {"w": np.ones(1), f"w{tf.SUFFIX}": np.zeros(1), f"b{tf.SUFFIX}": np.ones(2)}
    assert_holds(tf.write_bundle(tmp_path / "m", arrays), arrays)


@pytest.mark.parametrize("inside", ["", "saved_model.pb", "variables", "variables/variables.index"])
def test_a_saved_model_however_it_is_named(tmp_path, inside):
    assert_holds(tf.write_saved_model(tmp_path, WEIGHTS) / inside, WEIGHTS)


def test_a_saved_model_without_variables(tmp_path):
    graph = tf.write_frozen_graph(tmp_path, WEIGHTS).read_bytes()
    (tmp_path / "saved_model.pb").write_bytes(tf.saved_model(graph))
    with pytest.raises(UnknownFormatError, match="this SavedModel has no variables") as refusal:
        ts.open(tmp_path)
    assert_holds(str(refusal.value).rpartition("name ")[2], WEIGHTS)
    (tmp_path / "saved_model.pb").write_bytes(tf.saved_model(graph + tf.node("w", "VarHandleOp")))
    with pytest.raises(FormatError, match="has the variables 'w', but their values are missing"):
        ts.open(tmp_path / "saved_model.pb")


@pytest.mark.parametrize("dtype", ["float32", "int8", "float16", "complex64"])
@pytest.mark.parametrize("count", [0, 1, 4, 6])
def test_a_constants_last_value_fills_it(tmp_path, dtype, count):
    given = np.arange(-2, count - 2).astype(dtype)
    (tmp_path / "g.pb").write_bytes(tf.constant("c", tf.CODES[dtype], (2, 3), tf.listed_values(given)))
    expected = np.pad(given, (0, 6 - count), "edge") if count else np.zeros(6, dtype)
    assert_holds(tmp_path / "g.pb", {"c": expected.reshape(2, 3)})


def test_a_graph_says_what_it_lacks(tmp_path):
    (tmp_path / "g.pb").write_bytes(tf.node("w", "VariableV2") + tf.constant("s", tf.STRING, (), tf.field(8, b"a")))
    notes = assert_holds(tmp_path / "g.pb", {})
    assert "'w': this graph isn't frozen" in notes
    assert "aren't numbers: 's'" in notes


@pytest.mark.parametrize("write", [tf.write_tensorflow_checkpoint, tf.write_tensorflow_v1, tf.write_frozen_graph])
def test_any_changed_byte_gives_values_or_our_own_error(tmp_path, write, monkeypatch):
    for name in ("crc32c", "unmasked"):  # to reach the parsers
        monkeypatch.setattr(f"tensorsmith.formats.tensorflow.table.{name}", lambda _: 0)
    monkeypatch.setattr(tf, "masked_crc", lambda _: bytes(4))
    path = write(tmp_path, {"w": np.ones((1, 2), "f4"), "n": np.arange(2)})
    data, refusals = path.read_bytes(), 0
    for position in range(len(data)):
        for flip in (1, 0x80):
            path.write_bytes(data[:position] + bytes([data[position] ^ flip]) + data[position + 1 :])
            try:
                with ts.open(path) as opened:
                    for tensor in opened.values():
                        tensor.numpy()
            except TensorsmithError:
                refusals += 1
    assert 0 < refusals < 2 * len(data)


@pytest.mark.parametrize("rows", [3, 30_000])
def test_a_flipped_bit_in_the_data_stops_a_conversion_and_is_a_fault(tmp_path, rows):
    arrays = {"w": random_array("int32", (rows, 101)), "b": random_array("int32")}
    index = tf.write_bundle(tmp_path / "m", arrays)
    ts.convert(index, tmp_path / "sound.safetensors")
    assert ts.verify(index)
    data = bytearray((path := tmp_path / "m.data-00000-of-00001").read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(FormatError, match="entry 'w' fails its CRC"):
        ts.convert(index, tmp_path / "damaged.safetensors")
    assert [(fault.kind, fault.tensor) for fault in ts.verify(index).faults] == [("checksum", "w")]


def test_a_prefix_names_its_checkpoint_as_in_tensorflow(tmp_path, monkeypatch):
    tf.write_bundle(tmp_path / "run/step-5", WEIGHTS)
    monkeypatch.chdir(tmp_path)
    for prefix in (tmp_path / "run/step-5", "run/step-5"):
        assert_holds(prefix, WEIGHTS)
        assert ts.verify(prefix).tensors == len(WEIGHTS)


def test_the_pattern_that_an_old_sharded_saver_returns_names_its_checkpoint(tmp_path):
    for number, (name, array) in enumerate(WEIGHTS.items()):
        tf.write_old_checkpoint(tmp_path / f"model.ckpt-5-{number:05}-of-{len(WEIGHTS):05}", {name: array})
    assert_holds(tmp_path / f"model.ckpt-5-?????-of-{len(WEIGHTS):05}", WEIGHTS)
    assert file_for_prefix(tmp_path / "model.ckpt-5-?????-of-00099") is None


def test_a_constant_may_be_in_many_fields_but_each_counts_against_the_limit(tmp_path, monkeypatch):
    values, path = np.arange(-500, 500, dtype="i4"), tmp_path / "graph.pb"
    fields = b"".join(tf.listed_values(value) for value in values.reshape(-1, 1))
    path.write_bytes(tf.constant("c", tf.CODES["int32"], values.shape, fields))
    assert_holds(path, {"c": values})
    monkeypatch.setenv("TENSORSMITH_MAX_STEPS", "20000")
    with pytest.raises(FormatError, match="TENSORSMITH_MAX_STEPS"):
        ts.open(path)
