"""Output appears whole or not at all."""

import os
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch
from oracles import assert_holds

import tensorsmith as ts
from tensorsmith.storage import system

OLD, NEW = {"a": torch.zeros(4), "b": torch.zeros(4)}, {"a": torch.ones(4), "b": torch.full((4,), 1e9)}


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture(params=["file", "folder"])
def save(request, tmp_path):
    if request.param == "file":
        return lambda state, **options: ts.save(state, tmp_path / "out.safetensors", **options)
    return lambda state, **options: ts.save(state, tmp_path / "out", max_shard_size=8, **options)


def test_existing_output_needs_force_and_is_replaced_after_a_sync(save, tmp_path, monkeypatch):
    output = list(save(OLD).files)[-1]
    before = snapshot(tmp_path)
    with pytest.raises(ts.TensorsmithError, match=r"already exists.*--force"):
        save(NEW)
    assert snapshot(tmp_path) == before
    still_old = []
    monkeypatch.setattr(os, "fsync", lambda _: still_old.append(ts.open(output)["a"].numpy()[0] == 0))
    files = save(NEW, force=True).files
    assert still_old == [True] * len(files) + [False]
    assert_holds(output, NEW)


def interrupt(done, total):
    raise KeyboardInterrupt


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("fault", [{"dtype": "float16"}, {"progress": interrupt}])
def test_a_failure_changes_nothing(save, tmp_path, exists, fault):
    if exists:
        save(OLD)
    before = snapshot(tmp_path)
    with pytest.raises((OverflowError, KeyboardInterrupt)):
        save(NEW, force=True, **fault)
    assert snapshot(tmp_path) == before


def test_a_failure_among_the_renames_is_rolled_back(tmp_path, monkeypatch):
    ts.save(OLD, tmp_path, max_shard_size=8)
    before, rename = snapshot(tmp_path), system.rename_unless_taken

    def fail_on_the_index(source, target):
        if target.suffix == ".json":
            raise OSError(5, "Input/output error")
        rename(source, target)

    monkeypatch.setattr(system, "rename_unless_taken", fail_on_the_index)
    with pytest.raises(ts.TensorsmithError, match="Input/output error"):
        ts.save(NEW, tmp_path, max_shard_size=8, force=True)
    assert snapshot(tmp_path) == before


def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path):
    output = tmp_path / "out.safetensors"
    with pytest.raises(ts.TensorsmithError, match="already exists"):
        ts.save(NEW, output, progress=lambda *_: output.write_text("mine"))
    assert snapshot(tmp_path) == {output: b"mine"}


def test_converting_a_file_onto_itself(tmp_path):
    ts.save(NEW, path := tmp_path / "a.safetensors")
    ts.convert(path, path, dtype="bfloat16", force=True)
    assert_holds(path, {name: tensor.bfloat16() for name, tensor in NEW.items()})


def test_the_umask_gives_the_mode(cli, tmp_path):
    torch.save(NEW, tmp_path / "a.pt")
    assert cli("convert", "a.pt", "out/", umask=0o027).status == 0
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("out", "out/model.safetensors")] == [0o750, 0o640]


def test_a_write_that_fails_leaves_nothing(cli, tmp_path):
    torch.save(torch.ones(100_000), tmp_path / "a.pt")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # noqa: E731
    assert cli("convert", "a.pt", "b.safetensors", preexec_fn=limit).is_error("can't write b.safetensors")
    assert os.listdir(tmp_path) == ["a.pt"]


def test_output_larger_than_the_disk_is_refused_in_the_plan(tmp_path):
    with pytest.raises(ts.TensorsmithError, match="the disk has"):
        ts.save({"a": torch.ones(1).expand(2**50)}, tmp_path / "a.safetensors", dry_run=True)


def test_a_source_that_shrinks_is_an_error(tmp_path):
    ts.save(NEW, source := tmp_path / "a.safetensors")
    with ts.open(source) as checkpoint:
        os.truncate(source, source.stat().st_size - 4)
        with pytest.raises(ts.TensorsmithError, match="changed while"):
            ts.save(checkpoint, tmp_path / "b.safetensors")
    assert os.listdir(tmp_path) == ["a.safetensors"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_old_file_and_no_litter(tmp_path, number):
    torch.save(torch.ones(1, dtype=torch.float64).expand(2**30), tmp_path / "a.pt")
    (tmp_path / "b.safetensors").write_text("old")
    before = snapshot(tmp_path)
    command = [
        sys.executable,
        "-m",
        "tensorsmith",
        "convert",
        "a.pt",
        "b.safetensors",
        "--force",
        "--dtype",
        "fp8_e5m2",
    ]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 - a background job ignores it
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, preexec_fn=restore) as process:
        while process.poll() is None and not list(tmp_path.glob(".*/partial-*")):
            time.sleep(0.002)
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert snapshot(tmp_path) == before
