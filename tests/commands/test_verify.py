"""Faults are named by `verify`, and stop `convert`."""

import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensorsmith as ts
from tensorsmith.storage import system
from tensorsmith.storage.local import LocalFile


def flip(path, offset):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)


@pytest.mark.usefixtures("tiny_chunks")
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.T, lambda t: t[:-1]])
def test_a_flipped_byte_in_a_zip(tmp_path, view):
    torch.save({"fine": torch.ones(3), "w": view(torch.randn(70, 50))}, path := tmp_path / "a.pt")
    ts.convert(path, tmp_path / "good.safetensors", threads=3)
    assert ts.verify(path).ok
    flip(path, ts.open(path)["w"].location.data_start + 4000)
    assert [(fault.kind, fault.tensor) for fault in ts.verify(path).faults] == [("checksum", "w")]
    assert [entry.mismatches for entry in ts.diff(path, tmp_path / "good.safetensors").tensors] == [0, 1]
    with pytest.raises(ts.TensorsmithError, match=r"checksum.*'w'"):
        ts.convert(path, tmp_path / "bad.safetensors", threads=3)
    assert not (tmp_path / "bad.safetensors").exists()
    ts.convert(path, tmp_path / "rest.safetensors", exclude="w")


def test_checksums_take_no_second_pass(tmp_path, monkeypatch):
    torch.save({"w": torch.randn(3000, 2000)}, path := tmp_path / "a.pt")
    sizes, read_runs = [], LocalFile.read_runs
    monkeypatch.setattr(LocalFile, "read_runs", lambda *given: sizes.append(len(given[3])) or read_runs(*given))
    ts.convert(path, tmp_path / "b.safetensors", dtype="bf16", threads=4)
    ts.verify(path, threads=4)
    assert sum(sizes) < 2.01 * path.stat().st_size


def test_a_damaged_pickle_is_refused_at_open(tmp_path):
    torch.save({"weight": torch.ones(3)}, path := tmp_path / "a.pt")
    flip(path, path.read_bytes().index(b"weight"))
    with pytest.raises(ts.TensorsmithError, match=r"data\.pkl.*checksum"):
        ts.open(path)


def test_every_fault_of_a_folder_is_listed(cli, tmp_path):
    state = {"nan": [np.nan, np.inf], "zeros": np.zeros((2, 2)), "bias": [0.0, 0.0], "lost": [1.0, 1], "cut": [1.0, 1]}
    ts.save(state, folder := tmp_path / "m", max_shard_size=16)
    (folder / "model-00004-of-00005.safetensors").rename(folder / "model-00001-of-00009.safetensors")
    os.truncate(last := folder / "model-00005-of-00005.safetensors", last.stat().st_size - 1)
    outcome = cli("verify", "m", "--json")
    assert outcome.status == 1
    assert [(fault["kind"], fault["tensor"]) for fault in outcome.json["faults"]] == [
        ("nan", "nan"), ("infinity", "nan"), ("unreadable", "lost"), ("unreadable", "cut"), ("stale_shard", None),
    ]  # fmt: skip
    assert [warning["tensor"] for warning in outcome.json["warnings"]] == ["zeros"]
    outcome = cli("verify", "m/model-00002-of-00005.safetensors")
    assert (outcome.status, outcome.out.splitlines()[0]) == (0, "OK: no faults, 1 warning in 1 tensor (32 B)")


def test_a_failed_verification_is_false(tmp_path):
    ts.save({"w": [1.0]}, good := tmp_path / "good.safetensors")
    ts.save({"w": [np.nan]}, bad := tmp_path / "bad.safetensors")
    assert (bool(ts.verify(good)), bool(ts.verify(bad))) == (True, False)


def test_damage_is_a_fault_and_a_wrong_file_is_an_error(cli, tmp_path):
    torch.save(torch.ones(100), tmp_path / "a.pt")
    os.truncate(tmp_path / "a.pt", 500)
    (tmp_path / "b.pt").write_text("hello")
    assert [cli("verify", name).status for name in ("a.pt", "b.pt", "c.pt")] == [1, 2, 2]


@pytest.mark.parametrize("shard_size", [None, 8])
def test_reading_back_catches_a_bad_write(tmp_path, monkeypatch, shard_size):
    state, output = {"a": [1.0], "b": [np.nan]}, tmp_path / ("out" if shard_size else "out.safetensors")
    write_at = system.write_at
    with monkeypatch.context() as patch:
        patch.setattr(system, "write_at", lambda file, at, data: len(data) in (8, 16) or write_at(file, at, data))
        with pytest.raises(ts.TensorsmithError, match="'a' didn't read back"):
            ts.save(state, output, max_shard_size=shard_size, verify=True)
    assert os.listdir(tmp_path) == []
    assert ts.save(state, output, max_shard_size=shard_size, verify=True).tensors == ("a", "b")


def test_bytes_that_no_tensor_reads(tmp_path):
    torch.save({"w": torch.ones(3)}, path := tmp_path / "a.pt")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("a/extra", "some text")
    flip(path, path.read_bytes().index(b"some text"))
    assert ["a/extra" in fault.message for fault in ts.verify(path).faults] == [True]
    ts.save({"w": [1]}, path := tmp_path / "a.safetensors")
    path.write_bytes(path.read_bytes() + bytes(400))
    assert "400 B" in ts.verify(path).warnings[0].message
    assert "400 B" in ts.diff(path, {"w": [1]}).left_out[0]


def test_a_flipped_byte_in_a_large_transposed_tensor(tmp_path):
    torch.save({"w": torch.ones(3000, 4000).T}, path := tmp_path / "a.pt")
    ts.convert(path, tmp_path / "sound.safetensors", dtype="bfloat16")
    with path.open("r+b") as file:
        file.seek(30_000_000)
        file.write(b"\1")
    assert [(each.kind, each.tensor) for each in ts.verify(path).faults] == [("checksum", "w")]
    with pytest.raises(ts.TensorsmithError, match=r"CRC.*'w'"):
        ts.convert(path, tmp_path / "b.safetensors", dtype="bfloat16")


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"scheduler": ThreadPoolExecutor(1)}])
def test_a_flipped_byte_in_a_storage_that_is_spread_over_shards(tmp_path, options):
    torch.save(dict(zip("abc", torch.full((3, 100), 1234.5), strict=True)), path := tmp_path / "a.pt")
    path.write_bytes(path.read_bytes().replace(torch.tensor(1234.5).numpy().tobytes(), bytes(4), 1))
    for _ in range(2):  # the second time, a resumed run finds shards and reads nothing for them
        with pytest.raises(ts.TensorsmithError, match=r"CRC.*'a', 'b', 'c'"):
            ts.convert(path, tmp_path / "out", max_shard_size=400, **options)
    assert not (tmp_path / "out").exists()


def test_a_zip_entry_that_swallows_the_others(tmp_path):
    ts.save({name: [1] for name in "abc"}, path := tmp_path / "a.npz")
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + 33] ^= 1  # the length of its comment
    path.write_bytes(data)
    assert not ts.verify(path).ok
