"""Checkpoints inside compressed files, archives and wrapping folders."""

import io
import json
import random
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from jax_files import write_orbax
from oracles import assert_holds
from packed_files import ARCHIVERS, COMPRESSORS, files_under, tar_of, zip_of
from read_only_files import write_unzipped
from tensorflow_files import write_tensorflow_checkpoint

import tensorsmith as ts
from tensorsmith.storage import compression, decompressed

torch.manual_seed(0)
STATE = {"up.weight": torch.randn(64, 32), "up.bias": torch.randn(64), "steps": torch.arange(5)}
OTHER = {"down.weight": torch.randn(3, 4)}

each_compressor = pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
each_archiver = pytest.mark.parametrize("pack", ARCHIVERS.values(), ids=ARCHIVERS)


def saved(state, **options):
    torch.save(state, file := io.BytesIO(), **options)
    return file.getvalue()


def unzipped(state, prefix=""):
    with zipfile.ZipFile(io.BytesIO(saved(state))) as archive:
        return {prefix + name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_all(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def assert_opens_as(source, state, **options):
    with ts.open(source, **options) as checkpoint:
        assert set(checkpoint) == set(state)
        for name, tensor in state.items():
            assert checkpoint[name].tobytes() == tensor.contiguous().numpy().tobytes(), name


@pytest.fixture
def model(tmp_path):
    """The files of a sharded model folder."""
    ts.save(STATE, f"{tmp_path}/model/", max_shard_size=300)
    write_all(tmp_path / "model", {"config.json": b'{"model_type": "toy"}', "tokenizer.json": b"{}"})
    return files_under(tmp_path / "model")


@pytest.fixture
def decoded_bytes(monkeypatch):
    """Counts all that is decompressed. A survey keeps as little of these files as it would of large ones."""
    counts, read = [], compression.Cursor.read

    def counting(cursor, most):
        piece = read(cursor, most)
        counts.append(len(piece))
        return piece

    monkeypatch.setattr(compression.Cursor, "read", counting)
    monkeypatch.setattr(decompressed, "_EDGE_BYTES", 32 * 1024)
    monkeypatch.setattr(decompressed, "KEPT_BYTES", 2**40)  # so that no member counts as small
    return counts


# Compression


@each_compressor
@pytest.mark.parametrize("format", ["pytorch", "legacy", "safetensors", "gguf", "npz", "hdf5"])
def test_any_format_is_read_through_any_compression(file, compress, format):
    content = saved(STATE, _use_new_zipfile_serialization=False) if format == "legacy" else ts.encode(STATE, format)
    assert_opens_as(file(compress(content)), STATE)


@pytest.mark.parametrize("name", ["gzip", "zstd", "xz", "bzip2", "lz4"])
def test_the_members_of_a_compressed_file_are_joined(file, name):
    content = saved(STATE)
    members = [COMPRESSORS[name](part) for part in (content[:100], b"", content[100:5000], content[5000:])]
    assert_opens_as(file(b"".join(members) + bytes(40)), STATE)


def test_zstd_may_start_with_a_frame_to_skip(file):
    assert_opens_as(file(b"\x50\x2a\x4d\x18\4\0\0\0size" + COMPRESSORS["zstd"](saved(STATE))), STATE)


@each_compressor
def test_a_cut_is_found_on_opening(file, compress):
    whole = compress(saved(STATE))
    for length in (len(whole) - 1, len(whole) // 2, 20):
        with pytest.raises(ts.TensorsmithError, match=r"data is truncated.*fetch it again"):
            ts.open(file(whole[:length]))


@pytest.mark.parametrize("name", sorted(COMPRESSORS.keys() - {"lzma"}))  # which has no checksum
def test_a_flipped_bit_is_found_on_opening(file, name):
    damaged = bytearray(COMPRESSORS[name](safetensors.torch.save(STATE)))
    damaged[len(damaged) // 2] ^= 4
    with pytest.raises(ts.TensorsmithError, match=f"its {name} data is (damaged|truncated)"):
        ts.open(file(damaged))


def test_bytes_after_the_compressed_data_are_not_passed_over(file):
    with pytest.raises(ts.TensorsmithError, match="followed by something else"):
        ts.open(file(COMPRESSORS["gzip"](saved(STATE)) + saved(OTHER)))


def test_what_is_inside_is_named_if_it_is_no_checkpoint(file):
    with pytest.raises(ts.TensorsmithError, match="this is text"):
        ts.open(file(COMPRESSORS["gzip"](b"step,loss\n1,0.5\n")))


@pytest.mark.parametrize("name", ["gzip", "zstd"])
def test_ranges_are_read_in_any_order(file, name, decoded_bytes, monkeypatch):
    monkeypatch.setattr(decompressed, "_LEAST_WASTE", 0)
    values = np.random.default_rng(0).integers(16, size=6_000_000, dtype=np.uint8)
    with ts.open(file(COMPRESSORS[name](ts.encode({"w": values}, "npy")))) as checkpoint:
        choice = random.Random(0)
        for _ in range(200):
            start = choice.randrange(values.size)
            stop = start + choice.choice([1, 1000, 200_000])
            assert checkpoint["tensor"][start:stop].tobytes() == values[start:stop].tobytes()
    assert sum(decoded_bytes) < 7 * values.size  # since it turns to a temporary file


def large_state(count=12):
    generator = torch.Generator().manual_seed(0)
    return {f"layers.{n}.weight": torch.randn(256, 512, generator=generator) for n in range(count)}


@pytest.mark.parametrize("name", ["gzip", "zstd"])
@pytest.mark.parametrize("layout", ["pytorch", "shards"])
def test_a_conversion_decodes_twice_whatever_the_order_of_names(tmp_path, file, decoded_bytes, name, layout):
    state = large_state()
    content = saved(state)
    if layout == "shards":
        ts.save(dict(reversed(state.items())), f"{tmp_path}/model/", max_shard_size="2MiB")
        content = tar_of(dict(random.Random(0).sample(list(files_under(tmp_path / "model").items()), 4)))
    ts.convert(file(COMPRESSORS[name](content)), tmp_path / "out.safetensors")
    assert ts.diff(tmp_path / "out.safetensors", state).equal
    assert len(content) < sum(decoded_bytes) < 2.05 * len(content)


def test_gzip_resumes_near_what_is_wanted(file, decoded_bytes):
    state = large_state(24)
    with ts.open(file(COMPRESSORS["gzip"](saved(state)))) as checkpoint:
        decoded_bytes.clear()
        assert checkpoint["layers.20.weight"].tobytes() == state["layers.20.weight"].numpy().tobytes()
    assert 0 < sum(decoded_bytes) < 2 * 2**20


@pytest.mark.usefixtures("tiny_chunks")
def test_tensors_of_a_stream_and_of_a_file_are_written_side_by_side(tmp_path, file):
    """Small writes are joined across short gaps, which must not cover a tensor that was read out of turn."""
    state = {f"t{n:02}": torch.full((2,), n + 1.0) for n in range(20)}
    packed = dict(reversed(list(state.items())[::3]))
    ts.save({name: each for name, each in state.items() if name not in packed}, tmp_path / "plain.safetensors")
    with ts.open(file(COMPRESSORS["gzip"](saved(packed)))) as a, ts.open(tmp_path / "plain.safetensors") as b:
        ts.save({name: a[name] if name in a else b[name] for name in state}, tmp_path / "out.safetensors")
    assert_holds(tmp_path / "out.safetensors", state)


def test_a_compressed_file_that_changes_or_closes_is_not_read(file):
    path = file(COMPRESSORS["gzip"](saved(STATE)))
    with ts.open(path) as checkpoint:
        path.write_bytes(COMPRESSORS["gzip"](saved(OTHER)))
        with pytest.raises(ts.TensorsmithError, match="changed"):
            checkpoint["up.bias"].tobytes()
    with pytest.raises(ts.TensorsmithError, match="closed"):
        checkpoint["up.bias"].tobytes()


@pytest.mark.parametrize("name", ["tar.gz", "tar.zst", "zip"])
def test_memory_is_bounded(tmp_path, peak_mebibytes, name):
    members = {f"model/{n}.txt": bytes(3_000_000) for n in range(20)}
    members["model/model.safetensors"] = safetensors.torch.save({"w": torch.ones(6000, 8192)})
    (tmp_path / "packed").write_bytes(ARCHIVERS[name](members))
    assert peak_mebibytes("convert", "packed", "out/") < 150


# Archives


@each_archiver
@pytest.mark.parametrize("prefix", ["", "./", "run/final/", "../model/", "/home/me/" + "long" * 40 + "/"])
def test_a_packed_model_converts_as_its_folder_does(tmp_path, file, model, pack, prefix):
    shadows = {f"__MACOSX/{prefix}._config.json": b"x", f"{prefix}._model.safetensors.index.json": b"x"}
    packed = file(pack({prefix + name: content for name, content in model.items()} | shadows))
    ts.convert(packed, f"{tmp_path}/from-archive/")
    ts.convert(tmp_path / "model", f"{tmp_path}/from-folder/")
    assert files_under(tmp_path / "from-archive") == files_under(tmp_path / "from-folder")
    assert set(files_under(tmp_path / "from-archive")) == {"model.safetensors", "config.json", "tokenizer.json"}


@each_archiver
@pytest.mark.parametrize("name", ["model_weights.ckpt", "checkpoint-1", "a/b/model.pt", "weights.pt.gz"])
def test_the_one_checkpoint_among_other_files(file, pack, name):
    content = COMPRESSORS["gzip"](saved(STATE)) if name.endswith(".gz") else saved(STATE)
    assert_opens_as(file(pack({"model_config.yaml": b"a: 1", name: content, "code/run.py": b""})), STATE)


def test_containers_inside_containers(file):
    inner = zip_of({"model.pt.xz": COMPRESSORS["xz"](saved(STATE))})
    assert_opens_as(file(ARCHIVERS["tar.gz"]({"output/model.zip": inner})), STATE)


def test_a_folder_or_an_index_leads_to_compressed_files(tmp_path, model):
    write_all(tmp_path / "speech", {"README.md": b"", "speech.nemo": tar_of({"model_weights.ckpt": saved(STATE)})})
    assert_opens_as(tmp_path / "speech", STATE)
    write_all(tmp_path / "packed", {"model.pt.gz": COMPRESSORS["gzip"](saved(STATE))})
    assert_opens_as(tmp_path / "packed", STATE)
    assert ts.diff(ts.decode(ARCHIVERS["tar.gz"](model)), STATE).equal


def test_a_stray_array_does_not_make_a_zip_an_npz(file):
    assert_opens_as(file(zip_of({"model.pt": saved(STATE), "mean.npy": ts.encode(OTHER, "npy")})), STATE, root="model")


def test_a_member_is_named_by_its_path(tmp_path):
    (tmp_path / "all.tgz").write_bytes(
        ARCHIVERS["tar.gz"]({"a/1.pt": saved(STATE), "b.zip": zip_of({"2": saved(OTHER)})})
    )
    assert_opens_as(tmp_path / "all.tgz/a/1.pt", STATE)
    assert_opens_as(tmp_path / "all.tgz/b.zip/2", OTHER)
    with pytest.raises(ts.TensorsmithError, match=r"all\.tgz/a/3\.pt: the archive has no such file"):
        ts.open(tmp_path / "all.tgz/a/3.pt")


@pytest.fixture
def agent(file):
    """As Stable-Baselines3 saves one."""
    optimizer = {"state": {0: {"exp_avg": OTHER["down.weight"]}}, "param_groups": [{"lr": 0.1, "params": [0]}]}
    members = {"data": b"{}", "policy.pth": saved(STATE), "policy.optimizer.pth": saved(optimizer), "x.bin": b"\1" * 99}
    return file(zip_of(members, zipfile.ZIP_STORED))


def test_several_checkpoints_are_told_apart_by_their_names(agent, cli):
    expected = {f"policy.{name}": tensor for name, tensor in STATE.items()}
    assert_opens_as(agent, expected | {"policy.optimizer.state.0.exp_avg": OTHER["down.weight"]})
    outcome = cli("convert", agent, "out.safetensors")
    assert "--root" in outcome.err
    assert "x.bin" in outcome.out


@pytest.mark.parametrize("root", ["policy", "policy.pth", "policy/"])
def test_root_picks_one_checkpoint(agent, root):
    assert_opens_as(agent, STATE, root=root)


def test_root_goes_on_inside_a_checkpoint(agent):
    assert_opens_as(agent, {"0.exp_avg": OTHER["down.weight"]}, root="policy.optimizer.state")


def test_load_gives_each_checkpoint_s_own_object(agent):
    assert ts.load(agent, root="policy.optimizer")["param_groups"] == [{"lr": 0.1, "params": [0]}]
    with pytest.warns(UserWarning, match="several checkpoints"):
        whole = ts.load(agent)
    assert (list(whole["policy"]), list(whole["policy.optimizer"]["state"])) == (list(STATE), [0])


def test_root_picks_a_folder_with_its_config_beside_a_damaged_one(tmp_path, file, model):
    members = {f"run/checkpoint-{step}/{name}": content for step in (1, 2) for name, content in model.items()}
    members["run/checkpoint-1/model.safetensors.index.json"] = b'{"weight_map": '
    ts.convert(file(tar_of(members)), f"{tmp_path}/out/", root="checkpoint-2")
    assert_opens_as(tmp_path / "out", STATE)
    assert json.loads((tmp_path / "out/config.json").read_text()) == {"model_type": "toy"}


def test_a_checkpoint_beside_the_model_is_noted_and_can_be_picked(tmp_path, file):
    packed = file(tar_of({"model.safetensors": safetensors.torch.save(STATE), "ema.pt": saved(OTHER)}))
    assert any("'ema.pt'" in note for note in ts.convert(packed, tmp_path / "out.pt").left_out)
    assert_opens_as(packed, OTHER, root="ema")
    assert_opens_as(packed, {"weight": STATE["up.weight"], "bias": STATE["up.bias"]}, root="up")


def test_an_archive_without_a_checkpoint_says_what_it_has(file):
    with pytest.raises(ts.TensorsmithError, match=r"holds no checkpoint, only 'notes\.txt'"):
        ts.open(file(zip_of({"notes.txt": b"hello"})))


def test_a_tar_that_is_cut_anywhere_is_refused(file):
    whole = tar_of({"a.pt": saved(STATE), "b.pt": saved(OTHER)})
    with tarfile.open(fileobj=io.BytesIO(whole)) as archive:
        second = archive.getmember("b.pt")
    for length in (600, second.offset, second.offset + 100, second.offset_data + second.size - 1):
        with pytest.raises(ts.TensorsmithError, match="truncated"):
            ts.open(file(whole[:length]))


def test_a_zip_s_checksum_covers_a_member_without_one_of_its_own(tmp_path, file):
    damaged = bytearray(zip_of({"model.safetensors": safetensors.torch.save(STATE)}, zipfile.ZIP_STORED))
    damaged[2000] ^= 1
    with pytest.raises(ts.TensorsmithError, match="CRC"):
        ts.convert(file(damaged), tmp_path / "out.pt")
    assert not ts.verify(file(damaged))


def test_verify_reads_every_checkpoint_in_an_archive(tmp_path):
    members = {
        "good.pt": saved(STATE),
        "more/bad.pt.gz": COMPRESSORS["gzip"](saved({"w": torch.full((2,), torch.nan)})),
    }
    write_all(tmp_path / "run", {"checkpoints.tar.gz": ARCHIVERS["tar.gz"](members)})
    for source in ("run/checkpoints.tar.gz", "run"):
        assert [(fault.kind, fault.tensor) for fault in ts.verify(tmp_path / source).faults] == [("nan", "w")]


# Paths and limits


def test_no_name_leads_out_of_the_output(tmp_path, file, model):
    escaping = {"../../up.json": b"{}", "/top.json": b"{}", "a/../../../twice.json": b"{}", "..\\back.json": b"{}"}
    ts.convert(file(tar_of(model | escaping)), f"{tmp_path}/deep/er/out/")
    assert {name.rpartition("/")[0] for name in files_under(tmp_path / "deep")} == {"er/out"}


@pytest.mark.parametrize("target", ["../secret.pt", "{}/secret.pt", "model.pt"])
def test_a_link_is_never_followed_out_of_an_archive(tmp_path, target):
    write_all(tmp_path, {"secret.pt": saved(STATE), "in/model.tar": tar_of({"model.pt": target.format(tmp_path)})})
    with pytest.raises(ts.TensorsmithError, match=r"only a link.*--dereference"):
        ts.open(tmp_path / "in/model.tar")


def test_an_index_can_t_lead_out_of_an_archive(tmp_path):
    index = json.dumps({"weight_map": {"up.bias": "../secret.pt"}}).encode()
    write_all(tmp_path, {"secret.pt": saved(STATE), "model.tar": tar_of({"model.safetensors.index.json": index})})
    with pytest.raises(ts.TensorsmithError, match="not a file inside"):
        ts.open(tmp_path / "model.tar")


def test_nesting_is_limited(file):
    content = saved(OTHER)
    for level in range(11):
        if level == 10:
            assert_opens_as(file(content), OTHER)
        content = tar_of({"inner.tar": content}) if level % 2 else COMPRESSORS["gzip"](content)
    with pytest.raises(ts.TensorsmithError, match="TENSORSMITH_MAX_NESTING"):
        ts.open(file(content))


@pytest.mark.parametrize("shape", ["twice", "many"])
def test_all_levels_share_one_limit_on_expansion(file, monkeypatch, shape):
    monkeypatch.setenv("TENSORSMITH_MAX_EXPANSION", "8")
    gzip, zeros = COMPRESSORS["gzip"], safetensors.torch.save({"w": torch.zeros(2**20)})
    assert len(ts.open(file(gzip(gzip(zeros))))) == 1
    content = gzip(gzip(zeros * 3)) if shape == "twice" else tar_of({f"{n}.pt.gz": gzip(zeros) for n in range(3)})
    with pytest.raises(ts.TensorsmithError, match="TENSORSMITH_MAX_EXPANSION"):
        ts.open(file(content))


# Folders that wrap a checkpoint


@pytest.mark.parametrize("given", ["", "archive", "archive/data.pkl"])
def test_an_unzipped_torch_file(tmp_path, given):
    base = torch.randn(6, 4)
    state = STATE | {"transposed": base.T, "tied": base, "same": base}
    write_all(tmp_path, unzipped(state, "archive/"))
    assert_opens_as(tmp_path / given, state)
    assert ts.open(tmp_path / given).ties == [["tied", "same"]]
    assert ts.verify(tmp_path / given)


def test_an_unzipped_file_in_a_model_s_folder_or_in_a_tar(tmp_path, file):
    write_all(tmp_path / "model", unzipped(STATE, "pytorch_model.bin/") | {"config.json": b"{}"})
    assert_opens_as(tmp_path / "model", STATE)
    assert_opens_as(file(tar_of(unzipped(STATE, "archive/"))), STATE)
    assert_opens_as(file(zip_of(unzipped(STATE, "a/") | unzipped(OTHER, "b/"))), OTHER, root="b")


@pytest.mark.parametrize("cut", [None, 8])
def test_an_unzipped_file_that_lacks_a_storage_names_the_tensor(tmp_path, cut):
    files = unzipped(STATE)
    storage = files.pop("data/1")
    write_all(tmp_path, files | ({"data/1": storage[:cut]} if cut else {}))
    with pytest.raises(ts.TensorsmithError, match=r"'up\.bias' can't be read"):
        ts.open(tmp_path)


def test_a_plain_data_pkl_beside_a_model_is_no_unzipped_file(tmp_path):
    write_all(tmp_path, {"model.safetensors": safetensors.torch.save(STATE), "data.pkl": b"N.", "data/train.csv": b""})
    assert_opens_as(tmp_path, STATE)


def test_a_folder_of_the_hub_s_cache(tmp_path, file):
    old, new = "a" * 40, "b" * 40
    members = {"blobs/1": saved(OTHER), "blobs/2": saved(STATE), "refs/main": new.encode()}
    links = {
        f"snapshots/{old}/pytorch_model.bin": "../../blobs/1",
        f"snapshots/{new}/pytorch_model.bin": "../../blobs/2",
    }
    packed = file(tar_of({f"models--org--name/{name}": content for name, content in (members | links).items()}))
    assert_opens_as(packed, STATE)
    with tarfile.open(packed) as archive:
        archive.extractall(tmp_path, filter="data")
    assert_opens_as(tmp_path / "models--org--name", STATE)
    (tmp_path / "models--org--name/refs/main").unlink()
    with pytest.raises(ts.TensorsmithError, match="Name one, as in ") as refusal:
        ts.open(tmp_path / "models--org--name")
    assert_opens_as(str(refusal.value).rpartition(" as in ")[2].removesuffix("."), OTHER)


# Sound files that we don't read


def test_an_exported_program_is_named_and_the_advice_works(tmp_path, cli):
    layer, path = torch.nn.Linear(3, 2), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(layer, (torch.ones(1, 3),)), path)
    outcome = cli("inspect", path)
    assert outcome.is_error("PT2 archive", "torch.save(torch.export.load(FILE).state_dict, 'weights.pt')")
    torch.save(torch.export.load(path).state_dict, tmp_path / "weights.pt")
    assert_opens_as(tmp_path / "weights.pt", layer.state_dict())


@pytest.mark.parametrize("resource", ["model.pkl", "data.pkl"])
def test_a_torch_package_is_named_and_is_no_fault(tmp_path, cli, resource):
    with torch.package.PackageExporter(tmp_path / "model.pt") as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", resource, torch.nn.Linear(3, 2))
    assert cli("inspect", "model.pt").is_error("torch.package archive", "state_dict()")
    torch.save(STATE, tmp_path / "other.pt")
    assert ts.verify(tmp_path)


@pytest.mark.parametrize(("head", "kind"), [(b"\x1c\0\0\0TFL3", "TensorFlow Lite"), (b"7z\xbc\xaf\x27\x1c", "7z")])
def test_other_programs_files_are_named(file, head, kind):
    with pytest.raises(ts.TensorsmithError, match=f"{kind}.*doesn't read"):
        ts.open(file(head + bytes(range(200))))


def test_an_unzipped_checkpoint_beside_a_config(tmp_path):
    write_unzipped(tmp_path, {"w": np.arange(3)})
    (tmp_path / "config.json").write_text("{}")
    assert ts.open(tmp_path)["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(("member", "kind"), [("archive_format", "PT2"), (".data/extern_modules", "torch.package")])
def test_an_unzipped_foreign_archive_is_called_what_it_is(tmp_path, member, kind):
    (tmp_path / ".data").mkdir()
    (tmp_path / member).write_text("x")
    with pytest.raises(ts.TensorsmithError, match=f"content of a {kind} archive"):
        ts.open(tmp_path)


def test_steps_and_prefixes_inside_an_archive(tmp_path):
    for step in (1, 20):
        (tmp_path / "scratch").mkdir(exist_ok=True)
        (tmp_path / "manager").mkdir(exist_ok=True)
        write_orbax(tmp_path / "scratch", {"w": np.arange(step)}).rename(tmp_path / f"manager/{step}")
    (tmp_path / "a.tar").write_bytes(tar_of(files_under(tmp_path / "manager")))
    assert ts.open(tmp_path / "a.tar", root="20")["w"].shape == (20,)
    report = ts.verify(tmp_path / "manager")
    assert (report.tensors, report.warnings) == (2, ())
    (tmp_path / "tf").mkdir()
    write_tensorflow_checkpoint(tmp_path / "tf", {"w": np.arange(4)})
    (tmp_path / "b.tar").write_bytes(tar_of(files_under(tmp_path / "tf")))
    prefix = next((tmp_path / "tf").glob("*.index")).stem
    assert ts.open(tmp_path / "b.tar" / prefix)["w"].shape == (4,)
