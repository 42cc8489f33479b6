"""`inspect` and `convert`, as a user runs them."""

import hashlib
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from oracles import safetensors_metadata, torch_bytes

import tensorsmith as ts
from tensorsmith.base.units import parse_size
from tensorsmith.cli.folding import fold
from tensorsmith.dtype import as_dtype


@pytest.fixture
def state(tmp_path):
    model = {f"layers.{n}.weight": torch.randn(40, 30).T for n in range(12)}
    model |= {"embed": (embedding := torch.randn(5, 3)), "head": embedding, "ids": torch.arange(3)}
    torch.save({"model": model, "optimizer": {0: torch.ones(2)}, "epoch": 41}, tmp_path / "a.pt")
    return model


def test_inspect_folds_layers_and_shows_the_rest(cli, state):
    lines = [" ".join(line.split()) for line in cli("inspect", "a.pt").out.splitlines()]
    assert "model.layers.{0..11}.weight float32 [30, 40] 12 57.6 kB" in lines
    assert {"int64 1 tensor 3 elements 24 B", "model.embed = model.head", "epoch 41"} <= set(lines)
    assert "model.layers.7.weight" in cli("inspect", "a.pt", "--unfold").out


def test_a_folded_name_stands_for_exactly_its_members():
    names = [f"h.{layer}.e.{expert}" for layer in (0, 1, 2, 5) for expert in (0, 1)] + ["h.3.e.0", "fc1", "fc2"]
    assert [each.name for each in fold((name, ()) for name in names)] == [
        "h.{0..2,5}.e.{0..1}",
        "h.3.e.0",
        "fc1",
        "fc2",
    ]


def test_inspect_json_with_hashes(cli, state):
    listing = cli("inspect", "a.pt", "--json", "--hash", "--root", "model").json
    assert listing["format"] == "pytorch"
    assert [(t["name"], t["shape"], t["nbytes"], t["sha256"]) for t in listing["tensors"]] == [
        (name, list(t.shape), t.nbytes, hashlib.sha256(torch_bytes(t)).hexdigest()) for name, t in state.items()
    ]


def test_text_from_a_file_cant_drive_the_terminal(cli, tmp_path):
    torch.save({"\x1b[2Ja\n\u202e": torch.empty(1, device="meta"), "note": "\x1b]0;x\x07"}, tmp_path / "a.pt")
    for text in (cli("inspect", "a.pt").out, cli("convert", "a.pt", "b.safetensors").err):
        assert "\\x1b[2Ja\\n\\u202e" in text
        assert text.replace("\n", "").isprintable()


def test_convert_selects_casts_and_reports(cli, state, tmp_path):
    options = ["--root", "model", "--exclude", "layers.1*", "--dtype", "BF16", "--metadata", "a=b=c"]
    assert "Would write 12 tensors" in cli("convert", "a.pt", "b.safetensors", *options, "--dry-run").out
    assert os.listdir(tmp_path) == ["a.pt"]
    outcome = cli("convert", "a.pt", *options, "b.safetensors")
    assert (outcome.err, outcome.out.count("\n")) == ("", 1)
    assert "left out 1 tensor and 1 metadata value outside 'model'; 3 tensors by pattern" in outcome.out
    loaded = safetensors.torch.load_file(tmp_path / "b.safetensors")
    assert set(loaded) == {name for name in state if not name.startswith("layers.1")}
    for name, tensor in loaded.items():
        torch.testing.assert_close(tensor, state[name] if name == "ids" else state[name].bfloat16(), rtol=0, atol=0)
    assert safetensors_metadata(tmp_path / "b.safetensors") == {"format": "pt", "a": "b=c"}


@pytest.mark.usefixtures("tiny_chunks")
def test_output_is_the_same_for_any_thread_count(state, tmp_path):
    for threads in (1, 2, 7):
        ts.convert(tmp_path / "a.pt", tmp_path / f"{threads}.safetensors", dtype="fp16", threads=threads)
    assert len({path.read_bytes() for path in tmp_path.glob("*.safetensors")}) == 1


@pytest.mark.usefixtures("tiny_chunks")
def test_the_first_overflow_is_the_one_reported(tmp_path):
    values = np.full(5000, 1e6, np.float32)
    values[:1000], values[1000] = 0, 123456
    with pytest.raises(OverflowError, match="'w' holds 123456,"):
        ts.save({"w": values}, tmp_path / "a.safetensors", dtype="fp16", threads=8)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "Git LFS"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><title>Sign in</title>", "HTML"),
        (b"", "empty"),
        (bytes(2000), "zeros"),
        (b'{"error": "Entry not found"}', "Entry not found"),
        (b"\xfd7zXZ\0" + bytes(50), "xz"),
        (bytes(range(128, 256))[5:], "not a checkpoint"),
    ],
)
def test_what_is_no_checkpoint_is_named(cli, tmp_path, content, cause):
    (tmp_path / "a.pt").write_bytes(content)
    assert cli("convert", "a.pt", "b.safetensors").is_error("a.pt", cause)


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ("nothing.pt b.safetensors", ["nothing.pt", "No such file"]),
        ("a.pt b.xyz", ["--format", ".safetensors"]),
        ("a.pt b.safetensors --dtype bflot16", ["Did you mean 'bfloat16'"]),
        ("a.pt b.safetensors --dtype fp8", ["ambiguous", "float8_e5m2"]),
        ("a.pt b.safetensors --dtype int8", ["floating-point"]),
        ("a.pt b.safetensors --root modl", ["'modl'", "'model', 'optimizer'"]),
        ("a.pt b.safetensors --include weight", ["matches no tensor", "'*weight*'"]),
        ("a.pt b.safetensors --exclude *", ["no tensor to write"]),
        ("a.pt b.safetensors --metadata x", ["KEY=VALUE"]),
        ("a.pt b.safetensors --threads 0", ["at least 1"]),
        ("a.pt b.safetensors --max-shard-size 1GB", ["folder"]),
        ("a.pt b/ --max-shard-size big", ["not a size"]),
        ("a.pt a.pt/b.safetensors", ["not a folder"]),
        ("a.pt", ["DST", "--help"]),
    ],
)
def test_bad_options(cli, state, tmp_path, arguments, phrases):
    assert cli("convert", *arguments.split()).is_error(*phrases)
    assert os.listdir(tmp_path) == ["a.pt"]


def test_a_dtype_that_the_target_lacks(cli, tmp_path):
    torch.save({"spectrum": torch.ones(1, dtype=torch.complex128)}, tmp_path / "a.pt")
    assert cli("convert", "a.pt", "b.safetensors").is_error("complex128", "'spectrum'", "--exclude")


def test_options_as_people_type_them():
    assert [as_dtype(name) for name in ("BF16", "fp16", "f32", "torch.half", "FP8_E5M2", np.int8, torch.bfloat16)] == [
        "bfloat16", "float16", "float32", "float16", "float8_e5m2", "int8", "bfloat16",
    ]  # fmt: skip
    assert [parse_size(size) for size in ("5GB", "1.5 gb", "2GiB", "300m", 7)] == [5e9, 1.5e9, 2**31, 3e8, 7]


def test_the_main_job_imports_nothing_heavy(state, tmp_path):
    for arguments in (
        ["inspect", "a.pt"],
        ["convert", "a.pt", "b.safetensors", "--dtype", "bf16"],
        ["inspect", "b.safetensors"],
    ):
        command = [sys.executable, "-X", "importtime", "-m", "tensorsmith", *arguments]
        log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
        imported = {line.split()[-1] for line in log.splitlines()}
        assert "tensorsmith.core.tensor" in imported
        assert not imported & {"torch", "numpy", "ml_dtypes", "rich"}


def test_a_terminal_gets_a_progress_bar_in_bytes(state, tmp_path):
    code = "from tensorsmith.cli import main, progress; progress._PATIENCE = 0; main()"
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", code, "convert", "a.pt", "b.safetensors"]
    subprocess.run(command, cwd=tmp_path, stderr=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"57.8/57.8 kB" in os.read(screen, 65536)


def test_memory_is_constant_for_a_column_major_tensor(peak_mebibytes, tmp_path):
    torch.save(torch.ones(8192, 8192).T, tmp_path / "a.pt")
    assert peak_mebibytes("convert", "a.pt", "b.safetensors", "--dtype", "bf16", "--threads", "64") < 150
    assert peak_mebibytes("inspect", "a.pt", "--hash") < 150


def test_another_package_can_add_a_format(cli, state, tmp_path):
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
    (tmp_path / "toy-1.dist-info/entry_points.txt").write_text("[tensorsmith.formats]\ntoy = toy\n")
    (tmp_path / "toy.py").write_text("""
from tensorsmith.dtype import DTYPES
from tensorsmith.formats.base import FilePlan, only_tensor, stored_tensor

EXTENSIONS = (".toy",)

def sniff(source):
    return source.head.startswith(b"TOY!")

def read(source):
    tensor = stored_tensor(source.storage, 4, DTYPES["int64"], source.storage.size // 8)
    return source.checkpoint([("ids", tensor)], {}, "toy")

def plan(checkpoint):
    return FilePlan(4 + checkpoint.nbytes, [(0, b"TOY!")], [(4, only_tensor(checkpoint, "toy"))])
""")
    assert cli("convert", "a.pt", "b.toy", "--include", "*.ids", "--verify").status == 0
    assert cli("inspect", "b.toy", "--json", "--stats").json["tensors"][0]["max"] == 2
