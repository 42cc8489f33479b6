"""Output appears whole or not at all."""

import ctypes
import errno
import functools
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from oracles import assert_holds
from safetensors.torch import load_file

import tensorsmith as ts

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
    assert (still_old[: len(files)], still_old[-1]) == ([True] * len(files), False)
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


def no_links(*_):
    raise OSError(errno.EPERM, "Operation not permitted")


@pytest.mark.parametrize("has_links", [True, False])
def test_a_failure_among_the_renames_is_rolled_back(tmp_path, monkeypatch, has_links):
    ts.save(OLD, tmp_path, max_shard_size=8)
    before, failures = snapshot(tmp_path), [OSError(errno.EIO, "Input/output error")]

    def failing(rename):
        def fail_once_on_the_last_shard(source, target):
            if failures and Path(target) == tmp_path / "model-00002-of-00002.safetensors":
                raise failures.pop()
            rename(source, target)

        return fail_once_on_the_last_shard

    monkeypatch.setattr(os, "replace", failing(os.replace))
    monkeypatch.setattr(os, "rename", failing(os.rename))
    if not has_links:
        monkeypatch.setattr(os, "link", no_links)
    with pytest.raises(ts.TensorsmithError, match="Input/output error"):
        ts.save(NEW, tmp_path, max_shard_size=8, force=True)
    assert snapshot(tmp_path) == before
    assert not any(path.is_symlink() for path in tmp_path.iterdir())
    ts.save(NEW, tmp_path, max_shard_size=8, force=True)
    assert_holds(tmp_path, NEW)


KILLED_AT_A_STEP = """
import os, sys, tensorsmith as ts
from tensorsmith.cli import main
steps = int(sys.argv.pop(1))
def count(event, _):
    global steps
    if event in ("os.rename", "os.link", "os.symlink", "os.remove", "os.truncate") and (steps := steps - 1) < 0:
        os.kill(os.getpid(), 9)
sys.addaudithook(count)
main()
"""


def killed_at(step, *arguments):
    return (
        subprocess.call([sys.executable, "-B", "-c", KILLED_AT_A_STEP, *map(str, (step, "convert", *arguments))]) == -9
    )


def as_transformers_reads(folder):
    """The weights, by the reference reader, and the config."""
    files = ["model.safetensors"]
    if not (folder / files[0]).is_file():
        files = set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())
    weights = {name: each.tolist() for file in files for name, each in load_file(folder / file).items()}
    return weights, (folder / "config.json").read_text()


@pytest.mark.parametrize(("old_size", "new_size"), [(8, 8), (8, 99), (99, 8)])
def test_a_kill_at_any_step_leaves_the_old_folder_or_the_new(tmp_path, old_size, new_size):
    for name, state, size in (("old", OLD, old_size), ("new", NEW, 99)):
        ts.save(state, tmp_path / name, max_shard_size=size)
        (tmp_path / name / "config.json").write_text(json.dumps({"name": name}))
    models, seen = [as_transformers_reads(tmp_path / name) for name in ("old", "new")], []
    for step in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / f"out-{step}")
        is_killed = killed_at(step, tmp_path / "new", out, "--force", "--max-shard-size", new_size)
        seen.append(models.index(as_transformers_reads(out)))
        assert_holds(out, (OLD, NEW)[seen[-1]])
        assert ts.verify(out).ok
        ts.save(OLD, out, force=True)  # the next run tidies up
        assert not [path for path in out.iterdir() if path.is_symlink() or "switch" in path.name]
        assert as_transformers_reads(out) == (models[0][0], models[seen[-1]][1])
        if not is_killed:
            break
    assert (seen, seen[0], seen[-2]) == (sorted(seen), 0, 1)


def test_a_kill_leaves_an_empty_folder_without_a_model_or_with_all_of_it(tmp_path):
    ts.save(NEW, source := tmp_path / "new.safetensors")
    for step in itertools.count():
        (out := tmp_path / str(step)).mkdir()
        if not killed_at(step, source, out, "--max-shard-size", 8):
            break
        if not any(path.is_file() for path in out.iterdir()):
            ts.convert(source, out, max_shard_size=8, resume=True)
        assert_holds(out, NEW)
    assert step > 10


def test_a_link_that_a_kill_left_can_be_renamed(tmp_path):
    ts.save(NEW, source := tmp_path / "new.safetensors")
    for step in itertools.count():
        ts.save(OLD, f"{(out := tmp_path / str(step))}/")
        assert killed_at(step, source, out, "--force", "--max-shard-size", 8)
        if (out / "model.safetensors").is_symlink():
            break
    (out / "model.safetensors").rename(out / "backup.safetensors")
    shutil.copy(out / "backup.safetensors", out / "copy.safetensors", follow_symlinks=False)
    ts.convert(source, out, force=True)
    for name, state in (("backup", OLD), ("copy", OLD), ("model", NEW)):
        assert_holds(out / f"{name}.safetensors", state)


def test_old_files_that_cant_be_put_back_are_kept(tmp_path, monkeypatch):
    ts.save(OLD, tmp_path, max_shard_size=8)
    before, rename, allowed = set(snapshot(tmp_path).values()), os.rename, iter(range(2))
    monkeypatch.setattr(os, "link", no_links)
    monkeypatch.setattr(os, "rename", lambda *paths: (no_links if next(allowed, None) is None else rename)(*paths))
    with pytest.raises(ts.TensorsmithError, match=r"are in .*\.tmp/old"):
        ts.save(NEW, tmp_path, force=True)
    assert before < set(snapshot(tmp_path).values())


def test_a_kill_at_any_step_leaves_the_old_file_or_the_new(tmp_path):
    ts.save(NEW, source := tmp_path / "new.safetensors")
    for step in itertools.count():
        (out := tmp_path / "out.safetensors").write_text("old")
        is_killed = killed_at(step, source, out, "--force")
        assert out.read_bytes() in (b"old", source.read_bytes())
        if not is_killed:
            break
    assert (step > 2, out.read_bytes()) == (True, source.read_bytes())


def test_a_folder_of_links_is_replaced_without_touching_what_they_lead_to(tmp_path):
    ts.save(OLD, tmp_path / "blobs", max_shard_size=8)
    (out := tmp_path / "out").mkdir()
    for blob in (tmp_path / "blobs").iterdir():
        (out / blob.name).symlink_to(f"../blobs/{blob.name}")
    ts.save(NEW, out, max_shard_size=8, force=True)
    assert_holds(out, NEW)
    assert_holds(tmp_path / "blobs", OLD)


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(("slow_size", "quick_size"), [(8, 8), (8, 99), (99, 8)])
def test_a_writer_that_is_overtaken_replaces_all_or_nothing(tmp_path, force, slow_size, quick_size):
    overtake = functools.cache(lambda: ts.save(OLD, tmp_path / "out", max_shard_size=quick_size))
    with nullcontext() if force else pytest.raises(ts.TensorsmithError, match="already exists"):
        result = ts.save(NEW, tmp_path / "out", max_shard_size=slow_size, force=force, progress=lambda *_: overtake())
    assert_holds(tmp_path / "out", NEW if force else OLD)
    assert set((tmp_path / "out").iterdir()) == set((result if force else overtake()).files)


@pytest.mark.parametrize("name", ["out/", "out.safetensors"])
def test_writers_at_once_leave_the_output_of_one(tmp_path, name):
    def write(number):
        state = {key: torch.full((4,), number) for key in "abc"}
        size = 32 * (number % 3 + 1) if name == "out/" else None
        return ts.save(state, f"{tmp_path}/{name}", max_shard_size=size, force=True).files

    with ThreadPoolExecutor(6) as pool:
        for _ in range(5):
            outputs = list(pool.map(write, range(6)))
            (winner,) = {tensor.item(0) for tensor in ts.open(tmp_path / name).values()}
            assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(outputs[winner])


@pytest.mark.parametrize("call", ["pwrite", "fsync"])
def test_a_disk_that_fills_up_changes_nothing(save, tmp_path, monkeypatch, call):
    save(OLD)
    before = snapshot(tmp_path)
    monkeypatch.setattr(os, call, mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(ts.TensorsmithError, match=r"can't write.*No space left"):
        save(NEW, force=True)
    assert snapshot(tmp_path) == before


def obey_modes():
    if os.getuid() == 0:
        ctypes.CDLL(None).prctl(24, 1, 0, 0, 0)  # drops CAP_DAC_OVERRIDE


@pytest.mark.parametrize("name", ["out/", "out/model.safetensors", "out/inner/"])
def test_a_read_only_folder_is_named(cli, tmp_path, name):
    torch.save(NEW, tmp_path / "a.pt")
    ts.save(OLD, f"{tmp_path}/out/")
    (tmp_path / "out").chmod(0o555)
    before = snapshot(tmp_path)
    assert cli("convert", "a.pt", name, "--force", preexec_fn=obey_modes).is_error("can't write in out", "denied")
    assert snapshot(tmp_path) == before


def test_ctrl_c_among_the_renames_waits_for_them(tmp_path, monkeypatch):
    ts.save(OLD, tmp_path, max_shard_size=8)
    symlink, previous = os.symlink, signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(os, "symlink", lambda *arguments: (signal.raise_signal(signal.SIGINT), symlink(*arguments)))
    with pytest.raises(KeyboardInterrupt):
        ts.save(NEW, tmp_path, force=True)
    signal.signal(signal.SIGINT, previous)
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert_holds(tmp_path, NEW)


def test_a_source_that_is_rewritten_at_the_same_size_is_an_error(tmp_path):
    ts.save(NEW, source := tmp_path / "a.safetensors")
    os.utime(source, (0, 0))
    with pytest.raises(ts.TensorsmithError, match="changed while"):
        ts.convert(source, tmp_path / "b.safetensors", progress=lambda *_: source.write_bytes(source.read_bytes()))
    assert os.listdir(tmp_path) == ["a.safetensors"]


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
    command = [sys.executable, "-m", "tensorsmith", "convert", "a.pt", "b.safetensors", "--force", "--dtype", "fp16"]
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731 - a background job ignores it
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, preexec_fn=restore) as process:
        while process.poll() is None and not list(tmp_path.glob(".*/partial-*")):
            time.sleep(0.002)
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == (b"", 130)
    assert snapshot(tmp_path) == before


def modes(files):
    return {path.name: path.stat().st_mode & 0o777 for path in files}


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_replacing_a_file_keeps_its_mode_and_hides_its_draft_as_well(save, tmp_path, mode):
    def look_at_the_draft(*_):
        drafts.update(modes(tmp_path.rglob(".tensorsmith-*")))

    for path in save(OLD).files:
        path.chmod(mode)
    drafts = {}
    assert set(modes(save(NEW, force=True, progress=look_at_the_draft).files).values()) == {mode}
    (draft_mode,) = drafts.values()
    assert not draft_mode & {0o600: 0o077, 0o640: 0o007, 0o666: 0}[mode]


def test_weights_under_new_names_are_as_private_as_the_old_ones(tmp_path):
    ts.save(OLD, tmp_path)
    (tmp_path / "model.safetensors").chmod(0o600)
    assert set(modes(ts.save(NEW, tmp_path, max_shard_size=8, force=True).files).values()) == {0o600}


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to anyone")
@pytest.mark.parametrize("may_chown", [True, False])
def test_a_group_s_rights_stay_with_that_group(tmp_path, monkeypatch, may_chown):
    ts.save(OLD, path := tmp_path / "a.safetensors")
    os.chown(path, 1234, 5678)
    path.chmod(0o640)
    if not may_chown:
        monkeypatch.setattr(os, "chown", no_links)
    ts.save(NEW, path, force=True)
    expected = (1234, 5678, 0o640) if may_chown else (os.getuid(), os.getgid(), 0o600)
    assert (path.stat().st_uid, path.stat().st_gid, path.stat().st_mode & 0o777) == expected


def test_a_draft_that_cant_be_removed_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "rmdir", lambda *_, **__: no_links())
    with pytest.warns(UserWarning, match=r"\.tensorsmith-.*delete it"):
        ts.save(NEW, tmp_path / "a.safetensors")
